import pytest

from fp8convert import convert
from fp8convert.planning.card_entries import Entry, with_entry
from tests.checkpoints import UP, decoder, edited, save
from tests.storage.hub.loopback import QUOTA, REPO, Fault

TARGET = "org/fp8"


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def fp8(src, dst):
    convert(src, dst)
    return dst


@pytest.fixture
def earlier(hub, tmp_path):
    """A repo with another FP8 model, in other shards, and a file of the user's."""
    convert(save(tmp_path / "old", decoder(seed=50), shards=2), tmp_path / "old-fp8")
    (tmp_path / "old-fp8" / "scores.txt").write_text("mine")
    return hub.add(TARGET, tmp_path / "old-fp8")


def test_an_upload_is_one_commit_in_a_new_private_repo_and_reads_back_the_same(hub, command, fp8):
    (fp8 / ".env").write_text("not for the world")
    result = command("upload", fp8, TARGET)
    assert result["warnings"] == []
    repo = hub.repos[TARGET]
    assert (result["created"], result["private"], repo.private, len(repo.commits)) == (
        True,
        True,
        True,
        2,
    )
    assert ".env" not in repo.files()
    assert command("diff", fp8, TARGET)["verdict"] == "bytes"
    assert command("upload", fp8, TARGET)["commit"] is None
    assert len(repo.commits) == 2


def test_a_card_with_figures_is_uploaded_as_it_is(hub, command, fp8):
    card, _ = with_entry((fp8 / "README.md").read_text(), Entry("a", "b", "KL 0.01 ± 0.001"))
    (fp8 / "README.md").write_bytes(card.encode())
    assert command("upload", fp8, TARGET)["warnings"] == []
    assert hub.repos[TARGET].files()["README.md"] == card.encode()


def test_stale_shards_go_in_the_same_commit_and_nothing_else_does(earlier, command, fp8):
    result = command("upload", fp8, TARGET)
    assert result["deleted"] == [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
    assert earlier.files() == files_of(fp8) | {"scores.txt": b"mine"}
    assert (len(earlier.commits), result["private"]) == (2, False)


def test_files_that_the_conversion_did_not_write_are_named(hub, command, src, dst):
    (src / "LICENSE").write_text("theirs")
    convert(src, dst)
    names = [f"notes{i}.txt" for i in range(5)]
    for name in names:
        (dst / name).write_text("mine")
    (warning,) = command("upload", dst, TARGET)["warnings"]
    assert f"did not write: {', '.join(names)}." in warning
    assert {"LICENSE", *names} <= hub.repos[TARGET].files().keys()


def test_a_public_repo_gets_no_such_file_unasked(earlier, command, fp8):
    (fp8 / "notes.txt").write_text("mine")
    assert "confirm that with --public" in command("upload", fp8, TARGET)["error"]
    assert len(earlier.commits) == 1


def test_old_files_that_would_load_are_deleted_if_ours_and_else_stop_it(
    hub, command, fp8, tmp_path
):
    ours = ["additional_chat_templates/tools.jinja", "chat_template.jinja", "merges.txt"]
    theirs = ["adapter_config.json", "generation_config.json", "hf_quant_config.json"]
    old = save(tmp_path / "old", decoder(seed=50), shards=3)
    (old / "additional_chat_templates").mkdir()
    for name in *ours, "LICENSE":
        (old / name).write_text("old")
    convert(old, tmp_path / "old-fp8")
    repo = hub.add(TARGET, tmp_path / "old-fp8")
    repo.files().update(dict.fromkeys([*theirs, "scores.txt"], b"{}"))
    assert "with --replace" in command("upload", fp8, TARGET)["error"]
    assert len(repo.commits) == 1
    result = command("upload", fp8, TARGET, "--replace")
    assert result["deleted"] == ours
    assert repo.files().keys() == {*files_of(fp8), *theirs, "LICENSE", "scores.txt"}
    (warning,) = result["warnings"]
    assert f"how this model loads: {', '.join(theirs)}." in warning


def test_a_gated_source_in_a_public_repo_without_a_gate_needs_the_flag(hub, command, src, dst):
    hub.add(REPO, src, gated=True, admitted=True)
    result = command("convert", REPO, dst, "--upload", TARGET, "--public")["upload"]
    (warning,) = result["warnings"]
    assert "org/model, is gated, but org/fp8 is public and not gated" in warning
    assert "confirm that with --public" in command("upload", dst, TARGET)["error"]
    for flags in ["--dry-run"], []:  # before any work
        refused = command(
            "convert", REPO, again := dst.with_name("again"), "--upload", TARGET, *flags
        )
        assert "confirm that with --public" in refused["error"]
        assert not again.exists()
    hub.repos[TARGET].gated = hub.repos[TARGET].admitted = True
    assert command("upload", dst, TARGET)["warnings"] == []


def test_a_cards_gating_form_is_valid_and_gates_nothing(hub, command, src, dst):
    (src / "README.md").write_text("---\nextra_gated_eu_disallowed: true\n---\n")
    convert(src, dst)
    (warning,) = command("upload", dst, TARGET, "--public")["warnings"]
    assert "Gating is a setting of the repo" in warning
    assert command("upload", dst, "org/private", "--dry-run")["warnings"] == []


@pytest.mark.parametrize(
    ("card", "words"),
    [
        (
            b"---\nlicense: mine\nlibrary_name: [a]\n---\n",
            ['"license" must', '"library_name" must'],
        ),
        ("Caf\xe9".encode("cp1252"), ["README.md is not UTF-8"]),
    ],
)
def test_an_invalid_card_is_found_before_anything_is_created(hub, command, fp8, card, words):
    (fp8 / "README.md").write_bytes(card)
    error = command("upload", fp8, TARGET)["error"]
    assert all(word in error for word in words)
    assert not hub.repos


@pytest.mark.parametrize(("no_xet", "step"), [("1", "objects/batch"), ("0", "xet-write-token")])
def test_a_full_quota_is_reported_at_once_in_the_hubs_words(hub, command, fp8, no_xet, step):
    hub.storage_is_full = True
    settings = {"HF_HUB_DISABLE_XET": no_xet, "HF_XET_TELEMETRY_ENABLED": "0"}
    error = command("upload", fp8, TARGET, **settings)["error"]
    assert f"HTTP 403: {QUOTA}" in error
    assert "token" not in error
    assert 1 <= len(hub.requests(step)) <= 2  # Xet's reason takes a second request


def test_a_repo_with_sha256_ids_takes_a_commit_and_knows_it_again(hub, command, fp8):
    repo = hub.add(TARGET, object_format="sha256")
    assert command("upload", fp8, TARGET)["commit"] == repo.branches["main"]
    assert command("upload", fp8, TARGET)["uploaded"] == []


def test_a_dry_run_creates_nothing_and_public_changes_only_a_new_repo(hub, command, fp8):
    assert len(command("upload", fp8, TARGET, "--dry-run")["uploaded"]) == len(files_of(fp8))
    assert hub.requests("POST|PUT") == ["POST /api/validate-yaml"]
    assert not command("upload", fp8, "mine", "--public")["private"]
    assert not hub.repos["me/mine"].private
    hub.add(TARGET, private=True)
    assert "stays private" in command("upload", fp8, TARGET, "--public")["warnings"][0]


@pytest.mark.parametrize(
    ("flags", "branch"), [(["--revision", "fp8/v2"], "fp8/v2"), (["--create-pr"], "refs/pr/1")]
)
def test_a_branch_or_a_pull_request_leaves_main_alone(earlier, command, fp8, flags, branch):
    before, earlier.writable = earlier.files(), branch != "refs/pr/1"
    command("upload", fp8, TARGET, *flags)
    assert earlier.files() == before
    assert earlier.files(branch) == files_of(fp8) | {"scores.txt": b"mine"}


def test_a_pull_request_whose_answer_is_lost_is_not_opened_twice(hub, earlier, command, fp8):
    hub.faults.append(Fault("/commit/", "lost"))
    assert "did not confirm" in command("upload", fp8, TARGET, "--create-pr")["error"]
    assert len(earlier.commits) == 2


def test_a_model_that_is_not_fp8_is_replaced_only_on_request(hub, command, src, fp8):
    repo = hub.add(TARGET, src)
    assert "holds a model that is not FP8" in command("upload", fp8, TARGET)["error"]
    assert len(repo.commits) == 1
    repo.files().update(other := {"pytorch_model.bin": b"old"})
    assert "pytorch_model.bin" in command("upload", fp8, TARGET, "--replace")["warnings"][-1]
    assert repo.files() == files_of(fp8) | other


def test_a_folder_that_lost_a_side_file_is_refused(hub, command, src, dst):
    convert(src, dst)
    (dst / "tokenizer.json").unlink()
    assert "tokenizer.json is missing" in command("upload", dst, TARGET)["error"]


def test_a_broken_or_unfinished_folder_is_refused(hub, command, fp8, tmp_path):
    broken = edited(fp8, tmp_path / "broken", lambda tensors, _: tensors.pop(f"{UP}_scale_inv"))
    assert f"{UP} is FP8, but has no scales" in command("upload", broken, TARGET)["error"]
    (fp8 / "config.json").unlink()
    (fp8 / ".fp8convert-unfinished").mkdir()
    assert "unfinished" in command("upload", fp8, TARGET)["error"]
    assert not hub.repos


@pytest.mark.parametrize(
    ("target", "role", "token", "message"),
    [
        ("org/readonly", "write", {}, "may not write there"),
        ("others/new", "write", {}, "cannot create a repo under others"),
        (TARGET, "read", {}, "may only read"),
        (TARGET, "write", {"HF_TOKEN": ""}, "needs a token"),
        (TARGET, "write", {"HF_TOKEN": "hf_expired"}, "wrong or has expired"),
    ],
)
def test_convert_checks_access_before_it_converts(
    hub, command, src, dst, target, role, token, message
):
    hub.add("org/readonly", writable=False)
    hub.role = role
    assert message in command("convert", src, dst, "--upload", target, **token)["error"]
    assert not dst.exists()


def test_convert_uploads_in_one_go(hub, command, src, dst):
    assert command("convert", src, dst, "--upload", TARGET)["upload"]["commit"]
    assert files_of(dst).items() <= hub.repos[TARGET].files().items()


STEPS = (
    "whoami",
    "auth-check",
    "/tree/",
    "preupload",
    "objects/batch",
    "PUT",
    "validate-yaml",
    "/commit/",
)


@pytest.mark.parametrize("what", ["reset", 429, 500, 503, "lost"])
def test_a_passing_fault_at_each_step_still_gives_one_commit(hub, earlier, command, fp8, what):
    hub.faults += [Fault(step, what) for step in STEPS]
    assert command("upload", fp8, TARGET)["commit"]
    assert not any(fault.times for fault in hub.faults)
    assert (len(earlier.commits), earlier.files()) == (2, files_of(fp8) | {"scores.txt": b"mine"})


@pytest.mark.parametrize("what", ["expired token", "kill"])
@pytest.mark.parametrize(
    ("step", "skip"),
    [("preupload", 0), ("objects/batch", 1), ("PUT", 2), ("/commit/", 0), ("/tree/", 1)],
)
def test_a_fatal_fault_leaves_the_old_state_or_the_new_and_a_second_run_sends_the_rest(
    hub, earlier, start, command, fp8, step, skip, what
):
    states = earlier.files(), files_of(fp8) | {"scores.txt": b"mine"}
    hub.faults.append(Fault(step, 401 if what != "kill" else lambda: process.kill(), skip=skip))
    (process := start("upload", fp8, TARGET)).join()
    assert process.exitcode == (-9 if what == "kill" else 2)
    assert earlier.files() in states
    assert "error" not in command("upload", fp8, TARGET)
    assert (len(earlier.commits), earlier.files()) == (2, states[1])
    assert len(hub.requests("PUT")) == 3 + (step == "PUT" and what != "kill")  # a refused one


def test_a_file_that_the_hub_holds_wrongly_is_reported(hub, earlier, command, fp8):
    hub.faults.append(
        Fault("/tree/", lambda: earlier.files().update({"config.json": b"{}"}), skip=1)
    )
    assert "config.json in org/fp8 is not what was sent" in command("upload", fp8, TARGET)["error"]
