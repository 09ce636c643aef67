PYTHON ?= python3
BIN := .venv/bin
EXTRAS := dev,deepspeed,decord,hub,preview,tensorboard,wandb
# DeepSpeed looks for ninja there.
export PATH := $(CURDIR)/$(BIN):$(PATH)
READY := .venv/.installed

.PHONY: demo test test-gpu lint bench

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

bench: $(READY)
	$(BIN)/python benchmarks/sft_step.py
	$(BIN)/python benchmarks/sharing.py
	$(BIN)/python benchmarks/modes.py
	$(BIN)/python benchmarks/preprocessing.py
	$(BIN)/python benchmarks/preview.py
	$(BIN)/python benchmarks/simulation.py
	$(BIN)/python benchmarks/prediction.py

# Uses the Python at hand, since GPU machines come with their own build of torch.
test-gpu:
	PYTHONPATH=$(CURDIR):$(CURDIR)/processors:$(CURDIR)/models:$$PYTHONPATH $(PYTHON) -m pytest -m cuda
