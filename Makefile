# Each target makes its own virtual environment, and needs only Python 3.11 or later.
PYTHON ?= python3
WORKLOADS ?= ../shared/workloads

.PHONY: demo test lint benchmark

demo: .venv-demo/ready
	.venv-demo/bin/bitline demo

# The demo goes first, so that the virtual chip's kernels are compiled once and not by each worker.
test: .venv/ready
	.venv/bin/bitline demo > /dev/null
	OMP_NUM_THREADS=1 .venv/bin/pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

benchmark: .venv/ready
	.venv/bin/python benchmarks/speed.py
	.venv/bin/python benchmarks/schedules.py --tiny $(WORKLOADS)/models/mlperf_tiny
	.venv/bin/python benchmarks/analog.py --workloads $(WORKLOADS)
	.venv/bin/python benchmarks/encoders.py
	.venv/bin/python benchmarks/llm.py
	.venv/bin/python benchmarks/report.py
	.venv/bin/python benchmarks/sweep.py --workloads $(WORKLOADS)
	.venv/bin/python benchmarks/macro.py
	.venv/bin/python benchmarks/hazards.py
	.venv/bin/python benchmarks/fuzz.py

.venv-demo/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@
