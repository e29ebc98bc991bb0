# An image for the repair tasks of one Python project. In the project's folder:
#   podman build --file PATH/TO/python.Containerfile --tag myproject .
#   skopeo copy containers-storage:localhost/myproject oci:/data/images:myproject
# Then give its tasks "image_name": "myproject", and set sandbox.images=oci:/data/images:{image}.
ARG PYTHON=3.11
FROM docker.io/library/python:${PYTHON}-bookworm

RUN apt-get update && apt-get install --yes --no-install-recommends ripgrep && rm -rf /var/lib/apt/lists/*

# Editable, so that the only copy of the code is at /testbed, where each task's snapshot takes its place.
ARG PROJECT=.
COPY . /testbed
WORKDIR /testbed
RUN pip install --no-cache-dir pytest --editable "${PROJECT}"
