import json


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def task_row(instance_id="t", **columns):
    return {"instance_id": instance_id, "problem_statement": "It breaks.", **columns}


def labels(file, modules=None, entities=None):
    return {"file": file, "changes": {"edited_modules": modules, "edited_entities": entities}}
