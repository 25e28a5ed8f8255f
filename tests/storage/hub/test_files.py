import time
from functools import partial

import pytest
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

from fp8convert import convert
from tests.checkpoints import DOWN, UP, contents, decoder, gaussian, save
from tests.storage.hub.loopback import EGRESS, REPO, Fault

RECORDS_THE_SOURCE = {"fp8convert.json", "README.md"}


@pytest.fixture
def repo(hub, src):
    return hub.add(REPO, src)


def assert_converted(src, remote):
    convert(src, local := remote.with_name(f"{remote.name}-local"))
    assert {
        name for name, _ in contents(local).items() ^ contents(remote).items()
    } == RECORDS_THE_SOURCE


def cached_weights(tmp_path):
    return list((tmp_path / "hf").rglob("*.safetensors"))


def test_the_real_model_streams_to_the_same_folder_and_its_plan_is_cheap(
    hub, command, smollm, tmp_path, dst
):
    repo = hub.add(REPO, smollm)
    assert command("plan", REPO)["tensors_quantized"] == 210
    assert hub.sent < 1_000_000 + (smollm / "tokenizer.json").stat().st_size
    assert command("convert", REPO, dst)["revision"] == repo.branches["main"]
    assert_converted(smollm, dst)
    assert not cached_weights(tmp_path)
    assert len(hub.requests("GET /storage")) < 25
    assert len(hub.requests("resolve.*safetensors")) == 2  # once for each command


def test_many_small_tensors_take_few_requests(hub, command, tmp_path, dst):
    names = (
        f"model.layers.0.mlp.experts.{i}.{part}_proj.weight"
        for i in range(500)
        for part in ("up", "down")
    )
    src = save(tmp_path / "moe", {name: gaussian(128, 128) for name in names}, shards=2)
    hub.add(REPO, src)
    command("convert", REPO, dst)
    assert_converted(src, dst)
    assert len(hub.log) < 30
    hub.add("org/fp8", dst)
    hub.log.clear()
    assert command("diff", "org/fp8", REPO)["verdict"] == "bytes"
    assert len(hub.log) < 150


def test_a_sample_downloads_only_its_ranges(hub, command, tmp_path, dst):
    src = save(tmp_path / "large", decoder(hidden=512, inner=2048, layers=8), shards=2)
    convert(src, dst)
    hub.add(REPO, dst)
    for flags in ("--sample", "2"), ("--only", "layers.3.*.q_proj"):
        hub.sent = 0
        assert command("diff", dst, REPO, *flags)["ok"]
        assert hub.sent < 3_000_000 < sum(path.stat().st_size for path in dst.iterdir()) / 10


@pytest.mark.parametrize("what", ["reset", "short", 429, 500, 503])
def test_a_passing_fault_at_any_step_is_retried(hub, repo, command, src, dst, what):
    steps = f"models/{REPO}$", "/tree/", "config.json", "resolve.*00002-of", "/storage/"
    hub.faults += [
        *(Fault(step, what) for step in steps),
        Fault("/storage/", what, times=2, skip=3),
    ]
    assert command("convert", REPO, dst)["written"]
    assert not any(fault.times for fault in hub.faults)
    assert_converted(src, dst)


@pytest.mark.parametrize("headers", [{"Retry-After": "2"}, {"RateLimit": '"resolvers";r=0;t=2'}])
def test_the_servers_wait_is_honoured(hub, repo, command, headers):
    times = []
    hub.faults += [
        Fault("config.json", 429, headers=headers),
        Fault("config.json", lambda: times.append(time.time())),
    ]
    hub.faults.append(Fault("/tree/", lambda: times.append(time.time())))
    command("plan", REPO)
    assert times[1] - times[0] >= 2


def test_an_expired_address_is_asked_for_again(hub, repo, command, src, dst):
    hub.faults.append(Fault("tokenizer.json", lambda: setattr(hub, "signature", 1)))
    command("convert", REPO, dst)
    assert_converted(src, dst)


def test_a_store_that_refuses_every_address_is_not_asked_for_ever(hub, repo, command):
    hub.faults.append(Fault("/storage/", 403, 99, headers={"X-Error-Message": "Blocked region"}))
    assert "HTTP 403: Blocked region" in command("plan", REPO)["error"]
    assert len(hub.requests("/storage/")) <= 2 * 3


def test_a_spent_allowance_is_reported_at_once_in_the_hubs_words(hub, repo, command, dst):
    hub.egress_is_spent = True
    error = command("convert", REPO, dst)["error"]
    assert f"HTTP 402: {EGRESS}" in error
    assert "network" not in error
    assert len(set(hub.log)) == len(hub.log)


def test_the_revision_is_pinned(hub, repo, command, src, dst):
    hub.faults.append(Fault("/tree/", lambda: repo.commit({"config.json": b"{}"})))
    command("convert", REPO, dst)
    assert_converted(src, dst)


def test_a_server_that_ignores_ranges_is_noticed(hub, repo, command, src, tmp_path):
    hub.faults.append(Fault("tokenizer.json", lambda: setattr(hub, "honours_ranges", False)))
    assert "did not send the range" in command("convert", REPO, tmp_path / "late")["error"]
    assert "ignores ranges" in command("convert", REPO, tmp_path / "early")["notes"][0]
    assert_converted(src, tmp_path / "early")


def test_download_fills_the_cache_for_a_second_run_and_an_offline_one(hub, repo, command, tmp_path):
    command("convert", REPO, tmp_path / "first", "--download")
    hub.log.clear()
    command("convert", f"{REPO}@main", tmp_path / "second")
    offline = command("convert", REPO, tmp_path / "offline", HF_HUB_OFFLINE="1")
    assert "out of reach" in offline["warnings"][0]
    assert not hub.requests("resolve|storage")
    assert (
        contents(tmp_path / "first")
        == contents(tmp_path / "second")
        == contents(tmp_path / "offline")
    )

    hub.faults.append(Fault("/api/", 402, headers={"X-Error-Message": EGRESS}))
    assert EGRESS in command("plan", REPO)["warnings"][0]

    cached_weights(tmp_path)[0].unlink()
    assert "lacks" in command("convert", REPO, tmp_path / "partial", HF_HUB_OFFLINE="1")["error"]


def test_a_cache_that_lacks_what_loaders_read_stops_the_run(hub, src, command, tmp_path, dst):
    (src / "chat_template.jinja").write_text("{{ messages }}")
    commit, cache = hub.add(REPO, src).branches["main"], tmp_path / "hf"
    command("convert", REPO, tmp_path / "first", "--download")
    next(cache.rglob("chat_template.jinja")).unlink()
    next(cache.rglob("tokenizer.json")).unlink()
    offline = partial(command, "convert", REPO, dst, HF_HUB_OFFLINE="1")
    assert "add --leave-out tokenizer.json." in offline()["error"]

    # The client's own downloads leave a list of the repo's files.
    entries = {path.name: TreeCacheEntry(size=1, blob_id="0") for path in src.iterdir()}
    write_tree_cache(str(next(cache.rglob("snapshots")).parent), commit, entries)
    flags = ["--leave-out", "tokenizer.json"]
    assert "add --leave-out chat_template.jinja." in offline(*flags)["error"]
    assert offline(*flags, "--leave-out", "chat_template.jinja")["written"]


def test_a_new_commit_is_read_through_a_fault_and_leaves_the_cache_useful(
    hub, repo, command, tmp_path
):
    first = command("convert", REPO, tmp_path / "first", "--download")["revision"]
    second = repo.commit(repo.files() | {"README.md": b"news"})
    hub.log.clear()
    hub.faults.append(Fault(f"/api/models/{REPO}(/revision/main)?$", 503))
    assert command("convert", REPO, tmp_path / "online")["revision"] == second
    assert not hub.requests("safetensors$|storage")
    offline = command("convert", REPO, tmp_path / "offline", HF_HUB_OFFLINE="1")
    assert offline["revision"] == first


def test_a_refusal_comes_before_any_download(hub, repo, command, tmp_path, dst):
    dst.mkdir()
    (dst / "notes.txt").touch()
    assert "no conversion wrote" in command("convert", REPO, dst, "--download")["error"]
    assert not cached_weights(tmp_path)


def test_a_lost_network_and_an_interrupt_leave_finished_shards_to_go_on_from(
    hub, start, command, tmp_path, dst
):
    src = save(tmp_path / "two", {UP: gaussian(256, 256), DOWN: gaussian(256, 256)}, shards=2)
    second = hub.oid(hub.add(REPO, src).files()["model-00002-of-00002.safetensors"])
    hub.faults.append(Fault(second, 503, times=1000, skip=1, headers={"Retry-After": "500"}))
    process = start("convert", REPO, dst)
    while not list(dst.rglob(".model-00001*.done")) and process.is_alive():
        time.sleep(0.01)
    process.terminate()
    process.join(60)
    assert process.exitcode == 130  # and not after the server's 500 s
    hub.faults.clear()
    repo = hub.repos[REPO]
    began = f"{REPO}@{repo.branches['main']}"
    repo.commit(repo.files() | {"README.md": b"news"})
    assert f"To go on with it, read {began}" in command("convert", REPO, dst)["error"]
    assert command("convert", began, dst)["resumed_bytes"] >= 2 * 256 * 256
    assert_converted(src, dst)


@pytest.mark.parametrize(
    ("source", "environment", "message"),
    [
        ("org/modell", {}, "Did you mean org/model?"),
        ("org/nothing", {}, "It does not exist"),
        ("org/private", {"HF_TOKEN": ""}, "If it is private, run `hf auth login`"),
        ("org/private", {"HF_TOKEN": "hf_expired"}, "The Hub refused your token"),
        ("org/gated", {}, "org/gated is gated (HTTP 403: Your request awaits a review)"),
        (f"{REPO}@v9", {}, "has no revision 'v9'"),
        (REPO, {"HF_HUB_OFFLINE": "1"}, "nor in the Hub cache, and HF_HUB_OFFLINE is set"),
    ],
)
def test_each_failure_has_its_own_message(
    hub, repo, command, src, dst, source, environment, message
):
    hub.add("org/private", src, private=True)
    hub.add("org/gated", src, gated=True)
    assert message in command("convert", source, dst, **environment)["error"]
    assert not dst.exists()


def test_no_name_in_a_listing_leads_out_of_the_output(hub, repo, command, tmp_path):
    repo.files().update(
        dict.fromkeys(("../escaped.txt", "/1/escaped.txt", "a/../../escaped.txt"), b"x")
    )
    assert command("convert", REPO, tmp_path / "deep" / "dst", "--download")["written"]
    assert not list(tmp_path.rglob("escaped.txt"))
