PYTHON ?= python3
BIN := .venv/bin
# Paddle and MindSpore cannot share a process, so each suite gets its own.
SUITES := across with_torch with_mindspore trainers with_paddle with_jax cuda triton_engine core formats
FRAMEWORKS := torch paddle mindspore
QUICK ?= --quick
MARKS ?= not integration
BASE ?= HEAD
# Two suites run at once, so idle threads must not spin.
PYTEST = OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q \
	--require-all $(QUICK) -m "$(MARKS)"
TRAINERS := paddlenlp paddleformers mindformers timm verl torchtitan
# The suites start many processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-faults test-wheel docs lint benchmark test-oldest test-conformance $(SUITES:%=test-%)
.PHONY: test-integration test-round-trip test-triton-ascend test-mindspore-compiler test-hashes test-real-trainers test-oldest-frameworks $(FRAMEWORKS:%=test-oldest-%)

demo: .venv/installed-demo
	$(BIN)/python examples/relay.py

test: .venv/installed-dev
	@$(MAKE) --no-print-directory --keep-going --jobs=2 test-conformance $(SUITES:%=test-%)

test-integration: .venv/installed-dev
	@$(MAKE) --no-print-directory --keep-going --jobs=2 MARKS=integration \
		test-with_torch test-trainers test-across test-with_paddle

test-all:
	@$(MAKE) --no-print-directory test QUICK= MARKS=
	$(BIN)/python -m conformance.pages --check

$(SUITES:%=test-%): test-%: .venv/installed-dev
	@$(PYTEST) tests/$* > .venv/$*.log 2>&1; status=$$?; \
		echo "== tests/$*"; cat .venv/$*.log; exit $$status

test-conformance: .venv/installed-dev
	@$(PYTEST) conformance > .venv/conformance.log 2>&1; status=$$?; \
		echo "== conformance"; cat .venv/conformance.log; exit $$status

# Plants one fault at a time in a copy, and sees that the quick suite fails.
test-faults: .venv/installed-dev
	$(BIN)/python tests/faults.py

# Sees that the working tree gives the bits of the commit BASE. CASES="torch -k SOAP" narrows it.
test-hashes: .venv/installed-dev
	rm -rf build/hashes && mkdir -p build/hashes/base
	git archive --output build/hashes/base.tar $(BASE) polyopt adapters
	tar -xf build/hashes/base.tar -C build/hashes/base
	PYTHONPATH="$(CURDIR)/build/hashes/base:$(CURDIR)/build/hashes/base/adapters" \
		$(BIN)/python tests/hashes/run.py $(CASES) --write build/hashes
	$(BIN)/python tests/hashes/run.py $(CASES) --compare build/hashes

# MindSpore's parallel compiler, in a dry run that needs no GPU. It needs Open MPI, CUDA 11 with
# cuDNN 8 on LD_LIBRARY_PATH (the toolkit's stub serves as libcuda.so.1), and CUDA_HOME.
MPIRUN ?= mpirun
test-mindspore-compiler: .venv/installed-dev
	$(MPIRUN) -n 1 $(BIN)/python -m pytest -q tests/mindspore_compiler

# The Triton kernels in triton-ascend's interpreter and compiler. It replaces Triton's own files.
test-triton-ascend: .venv-ascend/installed
	.venv-ascend/bin/python -m pytest -q tests/triton_engine/test_interpreted.py
	.venv-ascend/bin/python -m pytest -q tests/ascend_compiler

.venv-ascend/installed: pyproject.toml tests/ascend_compiler/requirements.txt
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement tests/ascend_compiler/requirements.txt \
		--editable .
	touch $@

# The wheel beside each framework alone, in new environments.
test-wheel: .venv/installed-dev
	$(BIN)/python -m pytest -q tests/alone

docs: .venv/installed-dev
	$(BIN)/mkdocs build

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed-dev
	$(BIN)/python benchmarks/run.py

# The core under NumPy 1.26, with no framework installed. Set PYTHON to the oldest you have.
test-oldest:
	$(PYTHON) -m venv --clear .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet "numpy==1.26.4" ".[onnx]" hypothesis pytest
	.venv-oldest/bin/pytest -q tests/core

# Each adapter's suite on the oldest version of its framework, in an environment of its own.
test-oldest-frameworks: $(FRAMEWORKS:%=test-oldest-%)

$(FRAMEWORKS:%=test-oldest-%): test-oldest-%: .venv-oldest-%/installed
	.venv-oldest-$*/bin/python -m pytest -q tests/with_$*

.PRECIOUS: .venv-oldest-%/installed
.venv-oldest-%/installed: pyproject.toml tests/with_%/oldest.txt
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement tests/with_$*/oldest.txt --editable .
	touch $@

# Trainers whose requirements clash with ours, each in an environment of its own.
# PaddleNLP's experts fail on today's Paddle, and today's PaddleFormers needs a GPU for Qwen3.
EARLIER := .venv-paddlenlp/paddlepaddle-3.0.0 .venv-paddleformers/paddleformers-0.4.1

test-round-trip: .venv/installed-dev .venv-paddlenlp/trainer-installed
	$(BIN)/python -m pytest -q tests/real_trainers/test_paddlenlp.py::test_one_round_trip

test-real-trainers: .venv/installed-dev $(TRAINERS:%=.venv-%/trainer-installed) $(EARLIER)
	$(BIN)/python -m pytest -q tests/real_trainers

$(EARLIER): | .venv-paddlenlp/trainer-installed .venv-paddleformers/trainer-installed
	$(@D)/bin/python -m pip install --quiet --no-deps --target $@ $(subst -,==,$(@F)) astor decorator

.venv-%/trainer-installed: tests/real_trainers/%.txt
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $< --editable .
	touch $@

.venv/installed-%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]" paddlepaddle
	test $* != dev || $(BIN)/python -m pip install --quiet --constraint constraints.txt --upgrade \
		--no-deps --target .venv/references timm mindcv apollo-torch galore-torch
	touch $@
