# Each target makes its own virtual environment, and needs only Python 3.11 or later.
PYTHON ?= python3
WORKLOADS ?= ../shared/workloads
# A checkout of the last release, for the benchmarks that compare with it.
RELEASE ?=

QUICK_TESTS = tests/test_golden.py tests/test_api.py tests/test_docs.py tests/hardware tests/sim \
	tests/compiler/passes tests/compiler/test_codegen.py \
	$(addprefix tests/compiler/quant/test_,formulas.py precision.py products.py) \
	$(addprefix tests/compiler/plan/test_,edited_plans.py plans.py) \
	$(addprefix tests/compiler/frontend/onnx/test_,cases.py reader.py) \
	$(addprefix tests/analog/test_,devices.py reading.py) \
	$(addprefix tests/cli/test_,commands.py errors.py) tests/kernel/test_builder.py

# The tests that lean most on other packages, and need no framework.
VERSION_TESTS = tests/test_installs.py tests/runtime/test_images.py tests/runtime/test_sound.py \
	$(addprefix tests/cli/test_,commands.py errors.py start.py) \
	$(addprefix tests/compiler/frontend/onnx/test_,cases.py host_macs.py reader.py) \
	$(addprefix tests/compiler/frontend/tflite/test_,operators.py reader.py) \
	tests/kernel/test_tvm.py tests/metrics/test_detection.py tests/studio/test_toml_files.py \
	tests/macro/test_build.py::test_every_cell_passes_every_check[rram-mesh-rram-size0] \
	tests/sweep/test_search.py::test_a_search_keeps_to_its_limits \
	tests/sweep/test_local.py::test_every_port_asks_for_the_cluster_s_certificate

.PHONY: demo docs extension golden quick test long lint versions oldest newest benchmark

demo: .venv-demo/ready
	.venv-demo/bin/bitline demo

# Together these two run every test once.
test: SELECTION = not long
long: SELECTION = long
test long: .venv/ready
	OMP_NUM_THREADS=1 .venv/bin/pytest -q -n auto --maxprocesses 4 --dist worksteal -m "$(SELECTION)"

# For each small change: no test here needs a download, a system tool or ../shared.
quick: lint
	OMP_NUM_THREADS=1 .venv/bin/pytest -q -n auto --maxprocesses 4 --dist worksteal $(QUICK_TESTS)

# It records the golden programs anew, and shows what moved.
golden: .venv/ready
	.venv/bin/python tests/golden_programs.py

# The manual as a site, in build/site. mkdocs.yml makes a broken link an error.
docs: .venv/ready
	.venv/bin/mkdocs build

# The extension for VS Code, in build/bitline.vsix. It needs Node.js 18 and npm, and no Python.
extension:
	mkdir -p build
	cd editors/vscode && npm install --omit=optional && npm run package -- --out ../../build/bitline.vsix

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# The oldest and the newest packages that pyproject.toml allows. With -j2 both run at once.
versions: oldest newest

oldest: RESOLUTION = lowest-direct
# Two versions of Numba would replace each other's kernels.
oldest: export NUMBA_CACHE_DIR = $(CURDIR)/.venv-oldest/kernels
newest: RESOLUTION = highest
oldest newest: .venv-uv/ready
	.venv-uv/bin/uv venv --quiet --clear --seed --python .venv-uv/bin/python .venv-$@
	.venv-uv/bin/uv pip install --quiet --python .venv-$@ --resolution $(RESOLUTION) \
		-e '.[detection,llm,macro,sound,studio,sweep,tflite,tvm]' 'pytest>=9'
	OMP_NUM_THREADS=1 .venv-$@/bin/pytest -q -p no:cacheprovider $(VERSION_TESTS)

benchmark: .venv/ready
	.venv/bin/python benchmarks/speed.py
	.venv/bin/python benchmarks/turnaround.py $(if $(RELEASE),--baseline $(RELEASE))
	.venv/bin/python benchmarks/schedules.py --tiny $(WORKLOADS)/models/mlperf_tiny
	.venv/bin/python benchmarks/targets.py --workloads $(WORKLOADS)
	.venv/bin/python benchmarks/growth.py --workloads $(WORKLOADS)
	.venv/bin/python benchmarks/enumeration.py
	.venv/bin/python benchmarks/always_on.py
	.venv/bin/python benchmarks/census.py --tiny $(WORKLOADS)/models/mlperf_tiny
	.venv/bin/python benchmarks/analog.py --workloads $(WORKLOADS) $(if $(RELEASE),--baseline $(RELEASE))
	.venv/bin/python benchmarks/evaluation.py $(if $(RELEASE),--baseline $(RELEASE))
	.venv/bin/python benchmarks/remedies.py --workloads $(WORKLOADS) --estimates
	.venv/bin/python benchmarks/training.py --workloads $(WORKLOADS)
	.venv/bin/python benchmarks/few_bits.py --workloads $(WORKLOADS)
	.venv/bin/python benchmarks/encoders.py
	.venv/bin/python benchmarks/llm.py
	.venv/bin/python benchmarks/generation.py
	.venv/bin/python benchmarks/zoo.py --workloads $(WORKLOADS)
	.venv/bin/python benchmarks/report.py
	.venv/bin/python benchmarks/sweep.py --workloads $(WORKLOADS)
	.venv/bin/python benchmarks/search.py --workloads $(WORKLOADS)
	.venv/bin/python benchmarks/macro.py
	.venv/bin/python benchmarks/silicon.py --tiny $(WORKLOADS)/models/mlperf_tiny
	.venv/bin/python benchmarks/rtl.py --workloads $(WORKLOADS)
	.venv/bin/python benchmarks/synthesis.py
	.venv/bin/python benchmarks/cpp.py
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

# Unlike pip, uv can choose the oldest versions.
.venv-uv/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet 'uv>=0.9'
	touch $@
