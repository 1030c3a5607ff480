PYTHON ?= python3
MATRIX = $(PYTHON) -m matrix
# mypy reads torch's and Pillow's types from this stack.
TYPED_PYTHON = $(MATRIX) python today
DEMO_PYTHON = $(MATRIX) python 4.53.2+0.20.0

.PHONY: demo test test-vllm test-all runs lint test-gpu gpu-bundle rehearse-gpu-bundle evidence check-results new-releases docs bench

demo:
	@$(DEMO_PYTHON) -c ""
	@echo "== Stock transformers 4.53.2 and TRL 0.20.0 (VLFIX=0); the last lines of the run:"
	@VLFIX=0 $(DEMO_PYTHON) examples/train_shapes.py $(ARGS) 2>&1 | tail -n 4
	@echo "== The same script with vlfix:"
	@$(DEMO_PYTHON) examples/train_shapes.py $(ARGS)

test:
	$(MATRIX) test $(STACKS)

test-vllm:
	$(MATRIX) test --vllm

test-all:
	$(MATRIX) test --all

runs:
	$(MATRIX) runs $(or $(STACK),today) $(ARGS)

lint:
	$(MATRIX) python tools -m ruff check .
	$(MATRIX) python tools -m ruff format --check .
	$(MATRIX) python tools -m mypy -p vlfix -p matrix --python-executable "$$($(TYPED_PYTHON) -c 'import sys; print(sys.executable)')"
	$(MATRIX) python tools -c "from importlinter.cli import lint_imports_command as lint; lint(['--no-cache'])"

# Uses the environment that is already there, and installs nothing. DEVICE=cpu runs the same code without a GPU.
test-gpu:
	$(PYTHON) -m matrix.on_device $(DEVICE) $(ARGS)

gpu-bundle:
	$(MATRIX) bundle

rehearse-gpu-bundle: gpu-bundle
	$(MATRIX) rehearse $(ARGS)

evidence:
	$(MATRIX) evidence $(STACKS) $(addprefix --only=,$(ONLY))

check-results:
	$(MATRIX) check

new-releases:
	$(MATRIX) new-releases

docs:
	$(MATRIX) publish

bench:
	$(MATRIX) bench $(ONLY)
