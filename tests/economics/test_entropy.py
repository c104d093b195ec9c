from hypothesis import given
from hypothesis import strategies as st

from capkit.economics.metrics import compute_entropy, find_similar_texts
from capkit.library.capability import Capability


def build_capability(name, text, **contract):
    return Capability(name, "", {"goal": name, **contract}, text)


def test_entropy_score_is_share_with_any_defect():
    library = [
        build_capability("a", "Run the tests with make check."),
        build_capability("b", "Run all the tests with `make check`", conflicts_with=["c", "retired"]),
        build_capability("c", "Use pnpm."),
        build_capability("d", "Migrations go last.", goal="Review SQL changes", load="on-demand"),
        build_capability("e", "Look for locks.", goal="review SQL changes", load="on-demand"),
        build_capability("f", "Port 8443."),
        build_capability("g", "Target trunk."),
        build_capability("h", "Sign commits."),
    ]

    result = compute_entropy(library, stale={"f", "a"})

    assert (result.overlap, result.conflict) == ({"a": "b", "b": "a"}, {"b": "c", "c": "b"})
    assert (result.weak_differentiation, result.staleness) == ({"d": "e", "e": "d"}, ["a", "f"])
    assert result.score == 6 / 8
    assert compute_entropy([], ()).score == 0


@given(st.lists(st.sets(st.sampled_from("abcdefghijkl"), min_size=1), max_size=25))
def test_find_similar_texts_matches_brute_force(sets):
    expected = {
        str(i) for i, a in enumerate(sets) for j, b in enumerate(sets) if i != j and len(a & b) / len(a | b) >= 0.7
    }
    assert set(find_similar_texts({str(i): " ".join(words) for i, words in enumerate(sets)})) == expected


def test_find_similar_texts_frequent_words_finds_duplicates():
    duplicate = "special a b c d e f g h i"
    other_texts = {f"{word}{n}": f"{word} {word}{n}" for word in "abcdefghi" for n in range(201)}
    assert find_similar_texts({"first": duplicate, **other_texts, "last": duplicate}) == {
        "first": "last",
        "last": "first",
    }
