"""Check each file with a validator that needs neither a container engine nor the network."""

import shutil
import subprocess
import sys
import zipfile

import kubernetes_validate
import pytest
from deploy.files import DEPLOY, ROOT, UNIT, image_instructions, manifests, pods
from docker.utils.build import exclude_paths


def check(*command, **keywords):
    done = subprocess.run(command, capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_the_compose_file_fits_the_specification():
    check(
        sys.executable,
        "-m",
        "check_jsonschema",
        "--builtin-schema=vendor.compose-spec",
        DEPLOY / "compose.yaml",
    )


@pytest.mark.parametrize(
    "manifest", manifests(), ids=lambda found: f"{found['kind']} {found['metadata']['name']}"
)
def test_a_manifest_fits_its_schema(manifest):
    kubernetes_validate.validate(manifest, kubernetes_validate.latest_version(), strict=True)


def test_the_slurm_script_passes_shellcheck():
    check("shellcheck", DEPLOY / "slurm.sh")


def test_systemd_has_no_complaint_about_the_unit(tmp_path):
    installed = UNIT.read_text().replace("/opt/shardmill/bin/shardmill", sys.executable)
    (tmp_path / UNIT.name).write_text(installed)
    # A setting that it does not know is only a warning.
    assert UNIT.name not in check("systemd-analyze", "verify", tmp_path / UNIT.name)


def test_no_container_runs_as_root():
    assert int(image_instructions()["USER"].partition(":")[0]) > 0  # The kubelet can only check a number.
    assert [pod["spec"]["securityContext"]["runAsNonRoot"] for pod in pods()] == [True] * 3


def test_the_build_context_holds_the_whole_package_and_nothing_else(tmp_path):
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    context = exclude_paths(str(ROOT), [line for line in lines if line and not line.startswith("#")], "none")
    files = {name for name in context if not (ROOT / name).is_dir() or (ROOT / name).is_symlink()}
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    check(sys.executable, "-m", "hatchling", "build", "--target=wheel", cwd=tmp_path)

    (wheel,) = tmp_path.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packaged = {name.removeprefix("shardmill/") for name in archive.namelist() if "dist-info" not in name}
    spare = {name for name in files if name.removeprefix("shardmill/") not in packaged}
    assert spare == {".dockerignore", "LICENSE", "README.md", "pyproject.toml", "deploy/hatch_build.py"}
    assert {
        "cli/servers.py",
        "storage/dataset/commit.py",
        "tasks/planning/plan.py",
        "worker/queue/ledger/jobs.lua",
    } <= packaged
