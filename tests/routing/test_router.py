import pytest
from hypothesis import given
from hypothesis import strategies as st

from capkit.routing.eligibility import RouteRequest, RoutingCatalog, estimate_text_tokens
from capkit.routing.router import Router
from capkit.state.staleness import Staleness, Trigger
from tests.support.capabilities import index_by_id, make_capability

TESTS = make_capability("run-tests", "Run the tests the way CI does", "Run the tests with `make check`.")
MIGRATIONS = make_capability("migrations", "Write database migrations safely", "Create them with `alembic revision`.")
STALE = Staleness(Trigger("file", "Makefile"), "Makefile changed")


def route_task(capabilities, task, *, stale=(), evidence=(), evidence_ranks=None, files=(), **request):
    catalog = RoutingCatalog(
        index_by_id(*capabilities), dict.fromkeys(stale, STALE), frozenset(evidence), evidence_ranks or {}, files
    )
    return Router(catalog).route(RouteRequest(task, **request))


def make_deploy_rule(name, goal="Deploy the service", text="Follow the steps.", **contract):
    return make_capability(name, goal, text, **contract)


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("run the tests", ["run-tests"]),
        ("How do I TEST this change?", ["run-tests"]),
        ("add a migration for the users table", ["migrations"]),
        ("I'm on the billing service and need a migration that adds a nullable column to invoices", ["migrations"]),
        ("alembic", ["migrations"]),
        ("write a migration, then run the tests", ["migrations", "run-tests"]),
        ("write a poem about the sea", []),
        ("I want to run a marathon", []),
        ("make a cake and check the oven", []),
        ("what is the way to do it?", []),
        ("", []),
    ],
)
def test_route_two_rules_selects_matches(task, expected):
    routing = route_task([TESTS, MIGRATIONS], task)
    assert (sorted(routing.ids), routing.ambiguous) == (expected, ())


def test_route_empty_library_selects_nothing():
    assert route_task([], "run the tests").ids == ()


@pytest.mark.parametrize(
    "capability",
    [
        make_capability("kubernetes", "House style"),
        make_capability("one", "Kubernetes manifests"),
        make_capability("one", "House style", triggers=["kubernetes"]),
        make_capability("one", "House style", "Pin every Kubernetes image."),
        make_capability(
            "one", "Style", origin={"front_matter": "---\ndescription: >\n  Style. For: Kubernetes\n---\n"}
        ),
    ],
    ids=["id", "goal", "trigger", "text", "imported description"],
)
def test_route_term_in_any_field_matches(capability):
    assert route_task([TESTS, capability], "use kubernetes").ids == (capability.id,)


def test_route_trigger_requires_all_words():
    rule = make_capability("one", "House style", triggers=["roll back"])
    prefix = "Customers in Spain report blank invoices since Tuesday's upgrade of the rendering fleet, so "
    assert route_task([rule], prefix + "we are rolling back").ids == ("one",)
    assert route_task([rule], prefix + "we are rolling forward").ids == ()


def test_route_non_ascii_task_matches():
    rules = [make_capability("one", "数据库迁移"), make_capability("two", "Développer l'accès réseau")]
    assert route_task(rules, "请写一个数据库迁移").ids == ("one",)
    assert route_task(rules, "ACCE\u0300S RE\u0301SEAU").ids == ("two",)


@pytest.mark.parametrize(
    "candidates",
    [
        [
            make_deploy_rule("blue"),
            make_deploy_rule("green", text="Deploy with care, and watch the service for an hour afterwards."),
        ],
        [
            make_deploy_rule("deploy-helm", "Deploy the service with Helm"),
            make_deploy_rule("rollout", "Deploy the service with Ansible"),
        ],
        [
            make_deploy_rule("one", triggers=["deploy"]),
            make_deploy_rule("two", "Ship a service to the fleet", triggers=["deploy"]),
        ],
    ],
)
def test_route_tied_candidates_are_ambiguous(candidates):
    routing = route_task([*candidates, TESTS], "deploy the service")
    assert (routing.ids, routing.ambiguous) == ((), tuple(sorted(candidate.id for candidate in candidates)))


def test_route_distinguishing_word_breaks_tie():
    candidates = [
        make_deploy_rule("one", "Deploy the service with Helm"),
        make_deploy_rule("two", "Deploy the service with Ansible"),
    ]
    routing = route_task(candidates, "deploy the service with ansible")
    assert (routing.ids, routing.ambiguous) == (("two",), ())


def test_route_ambiguous_subject_keeps_other_match():
    routing = route_task(
        [make_deploy_rule("blue"), make_deploy_rule("green"), MIGRATIONS],
        "write a database migration and deploy the service",
    )
    assert (routing.ids, routing.ambiguous) == (("migrations",), ("blue", "green"))


def test_route_composable_capabilities_are_all_selected():
    assert set(
        route_task([make_deploy_rule("blue", composes_with=["green"]), make_deploy_rule("green")], "deploy").ids
    ) == {"blue", "green"}


def test_route_specialization_chain_selects_last():
    chain = [
        make_deploy_rule("a1"),
        make_deploy_rule("b1", specializes=["a1"]),
        make_deploy_rule("c1", specializes=["b1"]),
    ]
    assert route_task(chain, "deploy the service").ids == ("c1",)
    assert route_task(chain, "deploy the service", stale=["c1"]).ids == ("b1",)


def test_route_specialization_requires_its_case():
    library = [
        make_deploy_rule("general"),
        make_deploy_rule("special", "Deploy the service to Kubernetes", specializes=["general"]),
    ]
    assert route_task(library, "deploy the service to kubernetes").ids == ("special",)
    assert route_task(library, "deploy the service").ids == ("general",)


@pytest.mark.parametrize("other", ["a-helm", "z-helm"])
def test_route_unrelated_specialization_is_ignored(other):
    library = [
        make_deploy_rule("general"),
        make_deploy_rule("house", specializes=["general"]),
        make_deploy_rule(other, "Deploy the service with Helm", specializes=["general"]),
    ]
    routing = route_task(sorted(library, key=lambda item: item.id), "deploy")
    assert (routing.ids, routing.ambiguous) == (("house",), ())


def test_route_path_specialization_wins_without_shared_words():
    charts = make_capability(
        "charts", "Helm conventions", specializes=["general"], preconditions={"paths": ["charts/**"]}
    )
    assert route_task([make_deploy_rule("general"), charts], "deploy", paths=("charts/a.yaml",)).ids == ("charts",)
    assert route_task([make_deploy_rule("general"), charts], "deploy", paths=("src/a.py",)).ids == ("general",)


def test_route_tied_specializations_are_ambiguous():
    library = [
        make_deploy_rule("general"),
        make_deploy_rule("blue", specializes=["general"]),
        make_deploy_rule("green", specializes=["general"]),
    ]
    routing = route_task(library, "deploy the service")
    assert (routing.ids, routing.ambiguous) == ((), ("blue", "green"))


@pytest.mark.parametrize(
    ("paths", "expected"),
    [((), "anywhere"), (("docs/a.md",), "anywhere"), (("src/a.py",), "source"), (("x", "src/api/v1/a.py"), "handlers")],
)
def test_route_narrowest_preconditions_win(paths, expected):
    library = [
        make_deploy_rule("anywhere"),
        make_deploy_rule("source", preconditions={"paths": ["src/**"]}),
        make_deploy_rule("handlers", "Deploy the service behind the gateway", preconditions={"paths": ["src/api/**"]}),
    ]
    assert route_task(library, "deploy the service", paths=paths).ids == (expected,)


def test_route_path_match_alone_selects_nothing():
    assert (
        route_task([make_deploy_rule("one", preconditions={"paths": ["**"]})], "bake bread", paths=("a.py",)).ids == ()
    )


def test_route_tie_is_broken_by_evidence_then_cost():
    expensive, cheap = (
        make_deploy_rule("expensive", expected_cost={"tokens": 900}),
        make_deploy_rule("cheap", expected_cost={"tokens": 100}),
    )
    assert route_task([expensive, cheap], "deploy").ids == ("cheap",)
    assert route_task(
        [expensive, cheap], "deploy", evidence_ranks={"expensive": (True, 3), "cheap": (True, 2)}
    ).ids == ("expensive",)
    assert route_task(
        [expensive, cheap], "deploy", evidence_ranks={"expensive": (True, 0), "cheap": (False, 5)}
    ).ids == ("expensive",)


@pytest.mark.parametrize(
    ("contract", "reason", "satisfying_options"),
    [
        ({"permissions": ["network", "write"]}, "does not allow network, write", {"allow": ("write", "network")}),
        ({"preconditions": {"paths": ["*.{py,pyi}"]}}, "needs a path", {"paths": ("a.pyi",)}),
        ({"preconditions": {"files": ["charts/**"]}}, "no file matches", {"files": ["charts/app/values.yaml"]}),
    ],
)
def test_route_withheld_dependency_withholds_dependent(contract, reason, satisfying_options):
    library = [
        make_capability("login", "Obtain credentials", **contract),
        make_deploy_rule("deploy", dependencies=["login"]),
    ]
    assert reason in route_task(library, "obtain credentials").withheld["login"]
    routing = route_task(library, "deploy")
    assert routing.ids == ()
    assert reason in routing.withheld["deploy"]
    assert route_task(library, "deploy", **satisfying_options).ids == ("login", "deploy")


def test_route_missing_tool_withholds():
    assert route_task([make_deploy_rule("one", preconditions={"tools": ["git"]})], "deploy").ids == ("one",)
    assert route_task([make_deploy_rule("one", preconditions={"tools": ["no-such-tool"]})], "deploy").ids == ()


def test_route_unbuilt_dependency_withholds_unless_evidence():
    library = [make_deploy_rule("one", dependencies=["story"])]
    assert route_task(library, "deploy", evidence=["story"]).ids == ("one",)
    assert route_task(library, "deploy").withheld == {"one": "its dependency story is not built"}


def test_route_budget_includes_dependencies():
    library = [
        make_capability("login", text="x" * 400),
        make_deploy_rule("one", text="y" * 400, dependencies=["login"]),
    ]
    assert route_task(library, "deploy", budget=200).ids == ("login", "one")
    assert route_task(library, "deploy", budget=199).ids == ()


@pytest.mark.parametrize(("output_type", "is_compatible"), [("integer", True), ("string", False)])
def test_route_interface_mismatch_withholds(output_type, is_compatible):
    producer = make_capability("count", outputs={"schema": {"properties": {"n": {"type": output_type}}}})
    consumer = make_deploy_rule(
        "one", dependencies=["count"], inputs={"schema": {"properties": {"n": {"type": "number"}}}}
    )
    assert bool(route_task([producer, consumer], "deploy").ids) is is_compatible


def test_explain_lists_missing_trigger_words():
    router = Router(
        RoutingCatalog(index_by_id(make_capability("one", "House style", triggers=["rotate signing keys"]), TESTS))
    )
    reasons = {
        item.id: item.reason for item in router.explain(RouteRequest("renew the old keys"), {"new": "candidate"})
    }
    assert reasons["one"].endswith('"rotate signing keys" the task lacks: rotate, signing')
    assert reasons["run-tests"] == "it shares no word with the task"
    assert "candidate" in reasons["new"]


WORDS = st.sampled_from(["deploy", "service", "database", "invoice", "parser", "cache", "token", "queue"])
PHRASES = st.lists(WORDS, min_size=1, max_size=3).map(" ".join)


@st.composite
def generate_libraries(draw):
    capabilities = []
    for number in range(draw(st.integers(1, 7))):
        earlier = (
            st.lists(st.sampled_from([item.id for item in capabilities]), max_size=2, unique=True)
            if capabilities
            else st.just([])
        )
        edges = {
            kind: draw(earlier) for kind in ("dependencies", "specializes", "conflicts_with") if draw(st.booleans())
        }
        permissions = draw(st.sampled_from([[], [], ["network"]]))
        preconditions = draw(st.sampled_from([{}, {}, {"paths": ["src/**"]}]))
        contract = {"permissions": permissions, "preconditions": preconditions, **edges}
        capabilities.append(make_capability(f"c{number}", draw(PHRASES), draw(PHRASES), **contract))
    return capabilities


@given(generate_libraries(), st.data())
def test_route_random_library_satisfies_invariants(library, data):
    known = index_by_id(*library)
    task = data.draw(PHRASES)
    options = {
        "stale": data.draw(st.sets(st.sampled_from(sorted(known)), max_size=1)),
        "allow": data.draw(st.sampled_from([(), ("network",)])),
        "paths": data.draw(st.sampled_from([(), ("src/a.py",), ("docs/a.md",)])),
        "budget": data.draw(st.sampled_from([5, 10, 1000])),
    }
    routing = route_task(library, task, **options)

    for index, chosen in enumerate(routing.selected):
        assert chosen.id not in options["stale"]
        assert set(chosen.contract["permissions"]) <= set(options["allow"])
        assert not chosen.paths or options["paths"] == ("src/a.py",)
        assert set(chosen.get_edges("dependencies")) <= set(routing.ids[:index])
        assert not set(chosen.get_edges("conflicts_with")) & set(routing.ids)
    assert sum(map(estimate_text_tokens, routing.selected)) <= options["budget"]
    assert len(routing.ambiguous) != 1
    assert not set(routing.ambiguous) & set(routing.ids)
    assert not set(routing.withheld) & set(routing.ids)
    assert route_task(library, "sourdough marathon", **options).ids == ()
    shuffled = route_task(data.draw(st.permutations(library)), task, **options)
    assert (shuffled.ids, shuffled.ambiguous) == (routing.ids, routing.ambiguous)
