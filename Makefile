IS_SUPPORTED = -c 'import sys; sys.exit(sys.version_info < (3, 11))'
# Where `python3` is too old, a newer one is often installed beside it.
PYTHON ?= $(or $(shell for each in python3 python3.11 python3.12 python3.13 python3.14; do \
	$$each $(IS_SUPPORTED) 2>/dev/null && echo $$each && break; done),python3)
# pyenv's shim runs only a version that is selected.
MATRIX_PYTHON ?= $(shell PYENV_VERSION=3.12 python3.12 -c 'import sys; print(sys.executable)')
VENV ?= .venv
# hitorch and torchax cannot share a process, and torchax needs an older torch.
TORCHAX_VENV ?= .venv-torchax
BENCH_JAX ?= jax$(if $(shell command -v nvidia-smi),[cuda13])
# TensorFlow 2.22 cannot be imported with NumPy 2.6, which pip takes on a newer Python.
TENSORFLOW ?= tensorflow-cpu 'numpy<2.5'
VISION ?= torch==2.14.1 torchvision==0.29.1
PYTEST = -m pytest -n 2

REQUIRE_PYTHON = $(PYTHON) $(IS_SUPPORTED) || { \
	echo "hitorch needs Python 3.11 or newer, which $(PYTHON) is not. Choose another, as in:" \
	"make $(MAKECMDGOALS) PYTHON=/path/to/python" >&2; exit 1; }

.PHONY: demo test lint test-full test-architectures test-matrix test-gpu bench

demo: $(VENV)/.runtime
	$(VENV)/bin/python examples/train.py

test: $(VENV)/.dev
	$(VENV)/bin/python $(PYTEST)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

test-full: $(VENV)/.dev .venv-tensorflow/.ready .venv-libraries/.ready
	$(VENV)/bin/python $(PYTEST) -m ''
	.venv-tensorflow/bin/python -m pytest -m '' -k tensorflow tests/export
	.venv-tensorflow/bin/python -m pytest -m '' -k tensorflow tests/torchax/facade
	.venv-libraries/bin/python $(PYTEST) -m '' tests/libraries tests/integrations/test_torchvision.py
	cd tests && ../$(VENV)/bin/python -m conformance.sweep
	cd tests && CONFORMANCE_ENGINE=auto ../$(VENV)/bin/python -m conformance.sweep \
		--results ../build/auto.jsonl --report ../build/auto.md

test-architectures: .venv-libraries/.ready
	cd tests && XLA_FLAGS='--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false' \
		../.venv-libraries/bin/python -m architectures.sweep

test-matrix: test .venv-oldest/.ready .venv-newest/.ready
	.venv-oldest/bin/python $(PYTEST)
	.venv-newest/bin/python $(PYTEST)

# It sets nothing up, as a machine with a GPU has its own torch and JAX, and may be offline.
test-gpu:
	$(PYTHON) tests/on_gpu.py $(PART)

bench: $(VENV)/.bench $(TORCHAX_VENV)/.ready
	$(VENV)/bin/python -m benchmarks --torchax-python $(TORCHAX_VENV)/bin/python
	$(VENV)/bin/python -m benchmarks.generation
	$(VENV)/bin/python -m benchmarks.unchanged
	$(VENV)/bin/python -m benchmarks.report

# Like test-gpu, it installs and downloads nothing.
bench-gpu: $(addprefix bench-gpu-,$(or $(PART),Llama ResNet gpt2 Smol))

bench-gpu-Llama bench-gpu-ResNet:
	mkdir -p build
	PYTHONPATH=src $(PYTHON) -m benchmarks 'large $(@:bench-gpu-%=%)' --output build/$@.json \
		--contenders 'PyTorch|Inductor|hitorch'

bench-gpu-gpt2 bench-gpu-Smol:
	mkdir -p build
	PYTHONPATH=src $(PYTHON) -m benchmarks.generation $(@:bench-gpu-%=%) --random-weights \
		--output build/$@.json

$(VENV)/.runtime: pyproject.toml constraints.txt
	@$(REQUIRE_PYTHON)
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet -c constraints.txt -e .
	touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(VENV)/bin/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

$(VENV)/.bench: $(VENV)/.dev
	$(VENV)/bin/python -m pip install --quiet -c constraints.txt gguf matplotlib '$(BENCH_JAX)'
	touch $@

$(TORCHAX_VENV)/.ready: constraints.txt | $(VENV)/.dev
	$(VENV)/bin/uv venv --quiet --clear --python $(MATRIX_PYTHON) $(@D)
	$(VENV)/bin/uv pip install --quiet --python $(@D)/bin/python 'torch==2.11.*' torchax==0.0.13 \
		flax optax '$(BENCH_JAX)' $(shell grep '^jax\|^transformers' constraints.txt)
	touch $@

# Apart, so that the other tests show that nothing else needs TensorFlow.
.venv-tensorflow/.ready: pyproject.toml constraints.txt
	@$(REQUIRE_PYTHON)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -c constraints.txt -e '.[test]' $(TENSORFLOW)
	touch $@

# Apart, as torchvision works only with the build of torch that it was released with.
.venv-libraries/.ready: pyproject.toml constraints.txt
	@$(REQUIRE_PYTHON)
	$(PYTHON) -m venv $(@D)
	grep -v '^torch==' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet -c $(@D)/constraints.txt -e '.[libraries]' $(VISION)
	touch $@

.venv-oldest/.ready: RELEASES = 'torch==2.11.*' jax==0.11.2
.venv-newest/.ready: RELEASES = 'torch==2.16.*' jax==0.12.1
# uv links large packages from its cache, where pip would copy gigabytes into each environment.
.venv-oldest/.ready .venv-newest/.ready: $(VENV)/.dev
	$(VENV)/bin/uv venv --quiet --clear --python $(MATRIX_PYTHON) $(@D)
	$(VENV)/bin/uv pip install --quiet --python $(@D)/bin/python $(RELEASES) -e '.[test]' \
		$(shell grep '^transformers' constraints.txt)
	touch $@
