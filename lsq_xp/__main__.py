"""The command line: `python -m lsq_xp calibrate`."""

import argparse
import importlib

from lsq_xp import calibrate

MODULES = {"numpy": "numpy", "jax": "jax.numpy", "torch": "torch", "cupy": "cupy"}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m lsq_xp")
    summary = "measure this machine for the cost model, and save the profile"
    command = parser.add_subparsers(required=True, metavar="command").add_parser(
        "calibrate", help=summary, description=summary
    )
    command.add_argument("library", nargs="?", default="numpy", choices=MODULES)
    command.add_argument("--device", help="a PyTorch device, such as cuda:0")
    chosen = parser.parse_args(arguments)
    if chosen.device and chosen.library != "torch":
        command.error("--device is for torch: the other libraries use their default device")
    try:
        like = importlib.import_module(MODULES[chosen.library]).zeros(1)
    except ModuleNotFoundError:
        command.error(f"{chosen.library} is not installed")
    print(calibrate(like.to(chosen.device) if chosen.device else like))


if __name__ == "__main__":
    main()
