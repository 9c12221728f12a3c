import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
JAX = "0.10.2"  # Exact for preparing, because graph/lowering/stablehlo.py uses private parts.
GPU_COMPILER = [f"jax-cuda12-plugin=={JAX}", "nvidia-cuda-nvcc-cu12"]
CTRANSLATE2 = "ctranslate2>=4.5,<5"
FOR_RUNNING = re.findall(r"(?m)^\w.*", (HERE / "requirements-run.txt").read_text())

setup(
    name="meshrun",
    version=re.search(r'__version__ = "(.+)"', (HERE / "meshrun/__init__.py").read_text())[1],
    description="A gin-configured, device-agnostic runner for T5 on Mesh TensorFlow",
    long_description=(HERE / "README.md").read_text(),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    # gin/ ships inside the package: at the top level it would collide with the gin library.
    packages=[*find_packages(include=["meshrun*"]), "meshrun.gin"],
    package_dir={"meshrun": "meshrun", "meshrun.gin": "gin"},
    package_data={
        "meshrun": ["py.typed"],
        "meshrun.gin": ["*.gin"],
        "meshrun.demo": ["*.tsv", "*.model"],
        "meshrun.report": ["*.html"],
    },
    entry_points={"console_scripts": ["meshrun = meshrun.cli.main:launch"]},
    install_requires=[
        *FOR_RUNNING,
        "t5==0.9.4",
        "mesh-tensorflow==0.1.21",
        "gin-config==0.5.0",
        "tensorflow==2.22.0",
        # t5's seqio-nightly pins a tfds-nightly that owns the same files as tensorflow-datasets.
        # Their versions must agree, and this one needs the next three lines.
        "seqio-nightly==0.0.18.dev20250227",
        "tensorflow-datasets==4.9.2",
        "protobuf<7",
        "sentencepiece==0.2.1",
        "importlib_resources",
        f"jax=={JAX}",
        "setuptools",  # gin imports distutils, which from Python 3.12 only this supplies.
    ],
    extras_require={
        "cuda": [f"jax[cuda12]=={JAX}"],
        # Enough of CUDA for `meshrun plan` to compile for GPUs, without its large libraries.
        "gpu-compiler": GPU_COMPILER,
        "ctranslate2": [CTRANSLATE2],
        "wandb": ["wandb>=0.19"],
        "mlflow": ["mlflow>=2.16"],
        "tpu": [f"jax[tpu]=={JAX}"],
        "dev": [
            CTRANSLATE2,
            "wandb>=0.32",  # It has `wandb leet history`, which reads an offline run.
            *("mlflow-skinny", "sqlalchemy", "alembic"),  # A server, without the pages.
            "pytest",
            "pytest-xdist",
            "hypothesis",
            "import-linter",
            "selenium",
            "gcp-storage-emulator",
            "moto[s3]",
            "flask-cors",  # With this, moto has all that its S3 server needs.
            "ruff==0.17.8",
            "mypy==2.5.0",
        ],
    },
)
