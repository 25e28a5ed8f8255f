"""The process: `fp8convert`, and `python -m fp8convert`."""

import gc
import os


def main() -> None:
    # Start-up is half of a small conversion. numpy's BLAS, which is never used here, would start a
    # spinning thread for each core, and the collector would walk every module again and again.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(200_000)
    from fp8convert.cli.app import app

    try:
        app(prog_name="fp8convert")
    finally:
        gc.freeze()  # spares the last such walk, at exit


if __name__ == "__main__":
    main()
