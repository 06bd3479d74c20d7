"""Downloads what `check_gpu.sh` needs on a machine with no network, at the versions of `uv.lock`. It needs pip."""

import argparse
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
# The machine has its own builds of these.
ITS_OWN = {"jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "scipy", "pandas"}
LARGE = {"matplotlib", "pillow", "pyarrow", "scikit-learn"}
UNUSED = {"tensorflow-datasets", "huggingface-hub", "colorama"}
FOR_THE_CHECK = ("tokenizers", "pytest", "pytest-xdist", "hypothesis")
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{number}_x86_64" for number in (17, 24, 27, 28, 31, 34))]


def requirements(left_out: set[str]) -> list[str]:
    packages = {one["name"]: one for one in tomllib.loads((ROOT / "uv.lock").read_text(encoding="utf-8"))["package"]}
    found, wanted = set[str](), ["fedjax-ssp", *FOR_THE_CHECK]
    while wanted:
        if (name := wanted.pop()) not in found | left_out:
            found.add(name)
            wanted += [one["name"] for one in packages[name].get("dependencies", ())]
    return [f"{name}=={packages[name]['version']}" for name in sorted(found - {"fedjax-ssp"})]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python", default="3.12", help="the version on the machine with the GPU; default: 3.12")
    parser.add_argument("--large", action="store_true", help=f"also {', '.join(sorted(LARGE))}")
    options = parser.parse_args()
    if any(options.folder.glob("*.whl")):
        sys.exit(f"{options.folder} holds wheels already, and two versions of one would stop the install")
    pip, names = (
        [sys.executable, "-m", "pip", "--quiet"],
        requirements(ITS_OWN | UNUSED | (set() if options.large else LARGE)),
    )
    target = ["--only-binary=:all:", f"--python-version={options.python}", *(f"--platform={one}" for one in PLATFORMS)]
    subprocess.run([*pip, "download", "--no-deps", *target, "--dest", options.folder, *names], check=True)
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", options.folder, ROOT], check=True)
    sizes = [one.stat().st_size for one in options.folder.glob("*.whl")]
    print(f"Wrote {len(sizes)} wheels, of {sum(sizes) / 2**20:.0f} MiB, in {options.folder}")


if __name__ == "__main__":
    main()
