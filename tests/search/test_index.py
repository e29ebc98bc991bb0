import math
import os
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from codescout_jax.search import cache, entries
from codescout_jax.search.cache import IndexCache
from codescout_jax.search.entries import files_in
from codescout_jax.search.index import words
from codescout_jax.search.ranking import Ranker
from tests.sandboxes.helpers import write

CODE = {
    "shop/cart.py": (
        "class Cart:\n"
        "    def total(self, discount=0):\n"
        "        return sum(self.prices) - discount\n"
        "    def empty(self):\n"
        "        self.prices = []\n"
    ),
    "shop/mail.py": (
        "def send_receipt(address):\n    smtp.deliver(address)\n\n"
        "def total():\n    return outbox.size\n"
    ),
    "shop/settings.py": "CURRENCY = 'EUR'\n",
    "tests/test_cart.py": "def test_discount():\n    discount, discount, discount\n",
    "README.md": "discount " * 20,
}


def index_of(folder, files):
    write(folder / "tree", files)
    return IndexCache(folder / "cache").open(folder / "tree", files_in(folder / "tree"))


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return index_of(tmp_path_factory.mktemp("shop"), CODE)


def names(hits):
    return [f"{hit.file}:{hit.name}" for hit in hits]


def test_names_are_split_and_stemmed():
    assert words("HTTPServer.parse_headers(x2, größe)") == [
        "http",
        "server",
        "pars",
        "header",
        "größe",
    ]


def test_scores_are_those_of_the_textbook_formula(tmp_path):
    rng, vocabulary = random.Random(0), ["cat", "dog", "fish", "bird", "frog", "wolf"]
    bodies = [rng.choices(vocabulary, k=rng.randint(1, 20)) for _ in range(30)]
    index = index_of(tmp_path, {f"f{n:02}.py": ",".join(body) for n, body in enumerate(bodies)})
    average = np.mean([len(body) for body in bodies])

    def term_score(term, body):
        holders = sum(term in other for other in bodies)
        idf = math.log(1 + (len(bodies) - holders + 0.5) / (holders + 0.5))
        count = Counter(body)[term]
        return idf * count * 2.2 / (count + 1.2 * (0.25 + 0.75 * len(body) / average))

    expected = [term_score("cat", body) + term_score("wolf", body) for body in bodies]
    assert index.scores("file_body", "Cats, wolf and emu") == pytest.approx(expected, rel=1e-5)


def test_a_hit_has_its_path_lines_and_signature_and_is_never_a_test_or_prose(shop):
    first, second = Ranker(shop, "").search("discounts", 5)
    assert first == entries.Entry(
        "shop/cart.py", "Cart", "total", 2, 3, "def total(self, discount=0)"
    )
    assert second.name == "Cart.empty"
    whole_file = entries.Entry("shop/settings.py", None, None, 1, 1, "")
    assert Ranker(shop, "").search("currency", 5) == [whole_file]
    assert Ranker(shop, "discount").search("zebra", 5) == []
    assert Ranker(shop, "discount").search("", 5) == []


def test_the_issue_orders_what_the_query_finds_and_does_not_override_it(shop):
    about_mail, about_carts = "The outbox total is wrong", "The total ignores my discount"
    assert names(Ranker(shop, about_mail).search("total", 1)) == ["shop/mail.py:total"]
    assert names(Ranker(shop, about_carts).search("total", 1)) == ["shop/cart.py:Cart.total"]
    assert names(Ranker(shop, about_carts).search("smtp address", 1)) == [
        "shop/mail.py:send_receipt"
    ]
    assert names(Ranker(shop, about_carts + " when empty").search("Cart.empty()", 1)) == [
        "shop/cart.py:Cart.empty"
    ]


def test_a_traceback_and_a_path_point_to_their_code(tmp_path):
    twin = "def load(x):\n    return x.size\n\ndef save(x):\n    return x.size\n"
    index = index_of(tmp_path, {"p/a.py": twin, "p/b.py": twin})
    frames = [
        'File "C:\\lib\\p\\a.py", line 1, in load',
        'File "/x/p/b.py", line 4, in save',
        'File "os.py", line 9, in f',
    ]
    assert names([Ranker(index, "No size\n" + "\n".join(frames)).best_guess()]) == ["p/b.py:save"]
    assert Ranker(index, "No size\nSee p/b.py.").best_guess().file == "p/b.py"
    assert Ranker(index, "Zebras\nload fails").best_guess().name == "load"


@pytest.mark.parametrize(
    ("path", "source", "name"),
    [
        (
            "a.go",
            "package a\nfunc other() {}\nfunc (s *Shop) Refund() { rebate() }\n",
            "Shop.Refund",
        ),
        ("a.js", "function other() {}\nconst refund = () => rebate();\n", "refund"),
        (
            "a.ts",
            "class Shop {\n  other() {}\n  refund(n: number) { rebate(); }\n}\n",
            "Shop.refund",
        ),
        (
            "A.java",
            "class Shop {\n  void other() {}\n  void refund() { rebate(); }\n}\n",
            "Shop.refund",
        ),
        (
            "a.rs",
            "fn other() {}\nimpl Shop {\n    fn refund(&self) { rebate() }\n}\n",
            "Shop.refund",
        ),
        ("a.c", "int other(void) { return 0; }\nint refund(void) { return rebate(); }\n", "refund"),
        (
            "a.cpp",
            "int other() { return 0; }\nint Shop::refund() { return rebate(); }\n",
            "Shop.refund",
        ),
        ("a.rb", "def refund\n  rebate\nend\n", ""),
    ],
)
def test_other_languages(tmp_path, path, source, name):
    assert names(Ranker(index_of(tmp_path, {path: source}), "").search("rebate", 1)) == [
        f"{path}:{name}"
    ]


def test_what_is_not_indexed_in_full_is_counted_and_links_are_not_followed(tmp_path, monkeypatch):
    monkeypatch.setattr(entries, "MAX_FILE_BYTES", 50)
    write(tmp_path, {"outside/secret.py": "def password(): ..."})
    tree = write(tmp_path / "tree", {"old.py": "print 'legacy'", "big.py": "password = 1\n" * 9})
    (tree / "link.py").symlink_to(tmp_path / "outside/secret.py")
    (tree / "folder").symlink_to(tmp_path / "outside")
    index = index_of(tmp_path, {})
    assert Ranker(index, "").search("password secret", 5) == []
    assert names(Ranker(index, "").search("legacy", 5)) == ["old.py:"]
    assert sorted(index.skipped.values()) == [1, 1, 1]


def test_a_folder_without_code_has_no_hits(tmp_path):
    assert Ranker(index_of(tmp_path, {"notes.txt": "word"}), "word").best_guess() is None


@given(st.text(st.characters(), max_size=60), st.text(st.characters(), max_size=60))
def test_any_text_is_a_query_and_an_issue(shop, query, issue):
    hits = Ranker(shop, issue).search(f'{query} "discount AND ( body:\ud800', 2)
    assert 1 <= len(hits) <= 2 and set(hits) <= set(shop.entries)


def test_the_cache_goes_by_content_and_drops_the_least_recently_used(tmp_path, monkeypatch):
    built, write_index = [], cache.write_index
    monkeypatch.setattr(
        cache, "write_index", lambda *given: (built.append(given[1]["a.py"]), write_index(*given))
    )

    def look(folder, source, cap=2**30):
        tree = write(tmp_path / folder, {"a.py": source, "notes.txt": folder})
        os.utime(tree / "a.py", (1, 1))
        return IndexCache(tmp_path / "cache", cap).open(tree, files_in(tree))

    look("one", "def aa(): ...")
    stale = look("one", "def bb(): ...")  # The same size and time.
    assert look("two", "def aa(): ...").entries[0].name == "aa"
    assert len(built) == 2
    size = sum(path.stat().st_size for path in (tmp_path / "cache").glob("*/**/*")) // 2
    look("one", "def cc(): ...", cap=int(2.5 * size))
    look("one", "def aa(): ...")
    assert len(built) == 3
    assert names(Ranker(stale, "").search("bb", 1)) == ["a.py:bb"]
    look("one", "def bb(): ...")
    assert len(built) == 4


@pytest.mark.parametrize(
    "opening",
    [
        "## Description",
        "**Expected behavior**",
        "Traceback (most recent call last):",
        "<!-- Call us -->",
    ],
)
def test_a_template_line_is_not_taken_for_the_title(tmp_path, opening):
    decoy = "def describe():\n    return description, expected, behavior, traceback, call\n"
    index = index_of(
        tmp_path, {"a.py": decoy, "b.py": "def refund():\n    return coupon, basket\n"}
    )
    issue = f"{opening}\n\nA refund loses the coupon of my basket.\nThe coupon is then gone."
    assert Ranker(index, issue).best_guess().name == "refund"
