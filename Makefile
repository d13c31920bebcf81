# Every target does its own set-up. It needs Python 3.10 or later, a C++20 compiler and make.
PYTHON ?= python3
BUILD ?= build
# nproc would obey OpenMP's variables, which clusters often set to 1.
JOBS ?= $(shell env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc)
CMAKE_FLAGS ?=
DEMO_FLAGS ?=
WHEEL_PYTHON ?= 3.12

.PHONY: help demo build build-tests wheel test test-gpu test-all test-slow test-cpp test-python test-sanitizers \
	test-neon test-julia test-hosts lint lint-python lint-cpp reference clean
.NOTPARALLEL:

help:
	@echo "make demo       train a small transformer on heedful and on PyTorch's attention"
	@echo "make test       build, and run the tests; those for a GPU too, where there is one"
	@echo "make test-gpu   a quick check of every GPU kernel family and option"
	@echo "make test-all   make test, the slow tests, the sanitizers, NEON, Paddle and Julia"
	@echo "make test-hosts MaxText, torchtitan and PaddleFormers, in environments of their own"
	@echo "make lint       clang-format, clang-tidy, ruff and mypy"
	@echo "make build      the library, and the package in $(BUILD)/python"
	@echo "make wheel      a manylinux wheel and the sdist, in dist/"
	@echo "make reference  docs/reference.md, from the docstrings"

# $(call with,groups) starts a command line: it sets $$python and PATH for those files of requirements/.
with = python=$$($(PYTHON) tools/environment.py $(1)) && PATH="$$(dirname "$$python"):$$PATH" &&
FOR_TESTS = $(call with,build test optional)
FOR_SLOW_TESTS = $(call with,build test optional optional-slow optional-alone)
FOR_LINT = $(call with,build test optional lint)
# Set it to nothing if cmake and ninja are on the PATH already.
FOR_CMAKE = $(call with,build)

configure = cmake -S . -B $(BUILD) -G Ninja -DHEEDFUL_PYTHON=ON -DPython_EXECUTABLE="$$python" \
	--log-level=NOTICE $(1) $(CMAKE_FLAGS)
# The C++ tests take NVRTC and cuDNN from their wheels, as the Python tests do.
ctest = wheels=$$("$$python" -c "import sysconfig; print(sysconfig.get_path('purelib'))") && \
	LD_LIBRARY_PATH="$${LD_LIBRARY_PATH:+$$LD_LIBRARY_PATH:}$$wheels/nvidia/cu13/lib:$$wheels/nvidia/cudnn/lib" \
	ctest --test-dir $(BUILD) --output-on-failure -j $(JOBS)
# A file stays in one process, so that its fixtures are made once. Each process takes a gigabyte or two.
pytest = PYTHONPATH="$(CURDIR)/tests/python$${PYTHONPATH:+:$$PYTHONPATH}" "$$python" -m pytest \
	-o pythonpath="$(BUILD)/python tests/python" --numprocesses $(JOBS) --maxprocesses 8 --dist loadfile

build:
	@$(call with,build) $(call configure) && cmake --build $(BUILD) -j $(JOBS) --target heedful_python

demo: build
	@$(call with,build) PYTHONPATH=$(BUILD)/python "$$python" examples/train.py $(DEMO_FLAGS)

wheel:
	@tools/build_wheel.sh $(WHEEL_PYTHON)

reference:
	@$(FOR_TESTS) "$$python" tools/reference.py

build-tests:
	@$(FOR_TESTS) $(call configure,-DHEEDFUL_TESTS=ON) && cmake --build $(BUILD) -j $(JOBS)

test: build-tests
	@$(FOR_TESTS) $(ctest) --label-exclude slow --no-tests=error
	@$(FOR_TESTS) $(pytest)

test-gpu: build-tests
	@$(FOR_TESTS) PYTHONPATH=$(BUILD)/python "$$python" -m heedful info | grep '^GPU 0' || \
	{ echo "test-gpu needs a GPU; \`heedful info\` says why it finds none"; exit 1; }
	@$(FOR_TESTS) $(ctest) --label-regex gpu --tests-regex '^(tour|primitives)' --no-tests=error
	@$(FOR_TESTS) $(pytest) --dist worksteal -m quick_gpu

test-all: test-cpp test-julia test-python test-sanitizers test-neon

test-cpp: build-tests
	@$(FOR_TESTS) $(ctest) --no-tests=error

test-python: build-tests
	@$(FOR_SLOW_TESTS) $(pytest) -m '' --durations 20

test-slow: build-tests test-julia
	@$(FOR_TESTS) $(ctest) --label-regex slow
	@$(FOR_SLOW_TESTS) $(pytest) -m slow

# Checks as calls compile in two thirds of the time.
compact_checks = --param=asan-instrumentation-with-call-threshold=0
# The C ABI, the CPU kernels and the emulated GPU kernels, under AddressSanitizer and UndefinedBehaviorSanitizer.
test-sanitizers:
	@$(FOR_CMAKE) cmake -S . -B $(BUILD)/sanitized -G Ninja --log-level=NOTICE -DHEEDFUL_TESTS=ON \
	-DHEEDFUL_CUDNN=OFF -DCMAKE_BUILD_TYPE=Sanitized $(CMAKE_FLAGS) \
	-DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all $(compact_checks)" && \
	cmake --build $(BUILD)/sanitized -j $(JOBS) --target core_tests attention_tests primitives_test && \
	ctest --test-dir $(BUILD)/sanitized --output-on-failure -j $(JOBS) --no-tests=error \
	--tests-regex '^(core$$|attention|primitives)' --label-exclude 'slow|gpu'

test-julia: build
	@tools/test_julia.sh $(BUILD)/libheedful.so

test-hosts:
	@tools/build_wheel.sh
	@tools/test_hosts.sh

# The Arm kernels, cross-compiled and run under qemu. On Arm itself, `make test` has run them.
test-neon:
	@if ! command -v aarch64-linux-gnu-g++ >/dev/null || ! command -v qemu-aarch64 >/dev/null; then \
	echo "test-neon skipped: it needs Debian's g++-aarch64-linux-gnu and qemu-user"; exit 0; fi; \
	$(FOR_CMAKE) cmake -S . -B $(BUILD)/neon -G Ninja --log-level=NOTICE --toolchain cmake/aarch64.cmake \
	-DHEEDFUL_TESTS=ON -DHEEDFUL_CUDA=OFF && \
	cmake --build $(BUILD)/neon -j $(JOBS) --target attention_tests cpu_tests && \
	ctest --test-dir $(BUILD)/neon --output-on-failure -j $(JOBS) --no-tests=error --tests-regex '^qemu'

lint: lint-python lint-cpp

lint-python:
	@$(FOR_LINT) ruff format --check . && ruff check . && mypy

lint-cpp:
	@$(FOR_LINT) $(call configure,-DHEEDFUL_TESTS=ON) && "$$python" tools/lint_cpp.py $(BUILD) -j $(JOBS)

clean:
	rm -rf $(BUILD)
