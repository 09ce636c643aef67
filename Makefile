PYTHON ?= python3
BIN := .venv/bin
EXTRAS := dev,deepspeed,decord,hub,preview,tensorboard,wandb
# DeepSpeed looks for ninja there.
export PATH := $(CURDIR)/$(BIN):$(PATH)
READY := .venv/.installed

.PHONY: demo test gpu lint bench

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@

demo: $(READY)
	$(BIN)/python -m mmsp.demo prepare
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m mmsp.train examples/demo.yaml
	$(BIN)/python -m mmsp.demo score

test: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# PEERS names the virtual environments of LLaMA-Factory and of ms-swift; without it their rows stay as they are.
bench: $(READY)
	for name in speed sharing length reach modes preprocessing preview prediction working_set simulation; do \
		$(BIN)/python benchmarks/$$name.py || exit 1; done
	$(if $(PEERS),$(BIN)/python benchmarks/peers.py $(PEERS))

# Uses the Python at hand, since GPU machines come with their own build of torch.
gpu: export PYTHONPATH := $(CURDIR):$(CURDIR)/processors:$(CURDIR)/models:$(PYTHONPATH)
gpu:
	$(PYTHON) -m pytest -m cuda tests/test_attention.py tests/test_cuda.py; tests=$$?; \
		$(PYTHON) benchmarks/gpu.py && exit $$tests
