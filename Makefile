# Every target does its own set-up. It needs Python 3.10 or later, a C++20 compiler and make.
PYTHON ?= python3
BUILD ?= build
# nproc would obey OpenMP's variables, which clusters often set to 1.
JOBS ?= $(shell env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc)
CMAKE_FLAGS ?=
DEMO_FLAGS ?=

.PHONY: help demo build test test-all test-slow test-sanitizers test-neon test-julia lint clean
.NOTPARALLEL:

help:
	@echo "make demo       train a small transformer on heedful and on PyTorch's attention"
	@echo "make test       build, and run the tests; those for a GPU too, where there is one"
	@echo "make test-all   the same, the slow tests, the sanitizers, NEON, Paddle and Julia"
	@echo "make lint       clang-format, clang-tidy, ruff and mypy"
	@echo "make build      the library, and the package in $(BUILD)/python"

# $(call with,groups) starts a command line: it sets $$python and PATH for those files of requirements/.
with = python=$$($(PYTHON) tools/environment.py $(1)) && PATH="$$(dirname "$$python"):$$PATH" &&
FOR_TESTS = $(call with,build test optional)
# Set it to nothing if cmake and ninja are on the PATH already.
FOR_CMAKE = $(call with,build)

configure = cmake -S . -B $(BUILD) -G Ninja -DHEEDFUL_PYTHON=ON -DPython_EXECUTABLE="$$python" \
	--log-level=NOTICE $(1) $(CMAKE_FLAGS)
# The C++ tests take NVRTC and cuDNN from their wheels, as the Python tests do.
ctest = wheels=$$("$$python" -c "import sysconfig; print(sysconfig.get_path('purelib'))") && \
	LD_LIBRARY_PATH="$${LD_LIBRARY_PATH:+$$LD_LIBRARY_PATH:}$$wheels/nvidia/cu13/lib:$$wheels/nvidia/cudnn/lib" \
	ctest --test-dir $(BUILD) --output-on-failure -j $(JOBS)
pytest = "$$python" -m pytest -o pythonpath="$(BUILD)/python tests/python"

build:
	@$(call with,build) $(call configure) && cmake --build $(BUILD) -j $(JOBS) --target heedful_python

demo: build
	@$(call with,build) PYTHONPATH=$(BUILD)/python "$$python" examples/train.py $(DEMO_FLAGS)

test:
	@$(FOR_TESTS) $(call configure,-DHEEDFUL_TESTS=ON) && cmake --build $(BUILD) -j $(JOBS)
	@$(FOR_TESTS) $(ctest) --label-exclude slow --no-tests=error
	@$(FOR_TESTS) $(pytest)

test-all: test test-slow test-sanitizers test-neon

test-slow: test-julia
	@$(FOR_TESTS) $(call configure,-DHEEDFUL_TESTS=ON) && cmake --build $(BUILD) -j $(JOBS)
	@$(FOR_TESTS) $(ctest) --label-regex slow
	@$(call with,build test optional optional-slow optional-alone) $(pytest) -m slow

# The C ABI, the CPU kernels and the emulated GPU kernels, under AddressSanitizer and UndefinedBehaviorSanitizer.
test-sanitizers:
	@$(FOR_CMAKE) cmake -S . -B $(BUILD)/sanitized -G Ninja --log-level=NOTICE -DHEEDFUL_TESTS=ON \
	-DHEEDFUL_CUDNN=OFF -DCMAKE_BUILD_TYPE=Sanitized $(CMAKE_FLAGS) \
	-DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all" && \
	cmake --build $(BUILD)/sanitized -j $(JOBS) --target core_tests attention_tests primitives_test && \
	ctest --test-dir $(BUILD)/sanitized --output-on-failure -j $(JOBS) --no-tests=error \
	--tests-regex '^(core$$|attention|primitives)' --label-exclude 'slow|gpu'

test-julia: build
	@tools/test_julia.sh $(BUILD)/libheedful.so

# The Arm kernels, cross-compiled and run under qemu. On Arm itself, `make test` has run them.
test-neon:
	@if ! command -v aarch64-linux-gnu-g++ >/dev/null || ! command -v qemu-aarch64 >/dev/null; then \
	echo "test-neon skipped: it needs Debian's g++-aarch64-linux-gnu and qemu-user"; exit 0; fi; \
	$(FOR_CMAKE) cmake -S . -B $(BUILD)/neon -G Ninja --log-level=NOTICE --toolchain cmake/aarch64.cmake \
	-DHEEDFUL_TESTS=ON -DHEEDFUL_CUDA=OFF && \
	cmake --build $(BUILD)/neon -j $(JOBS) --target attention_tests cpu_tests && \
	ctest --test-dir $(BUILD)/neon --output-on-failure -j $(JOBS) --no-tests=error --tests-regex '^qemu'

lint:
	@$(call with,build test optional lint) ruff format --check . && ruff check . && mypy && \
	$(call configure,-DHEEDFUL_TESTS=ON) && "$$python" tools/lint_cpp.py $(BUILD)

clean:
	rm -rf $(BUILD)
