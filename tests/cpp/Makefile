# Builds and runs the GoogleTest suite of csrc/lt, which needs neither PyTorch nor a GPU.
# Run it from the top folder, as `make test-cpp`.

ifneq ($(filter-out thread address,$(SANITIZE)),)
$(error SANITIZE is "$(SANITIZE)", but must be thread or address)
endif

CUDA_HOME ?= $(patsubst %/bin/nvcc,%,$(realpath $(shell command -v nvcc || echo /usr/local/cuda/bin/nvcc)))
BUILD := build/cpp-$(or $(SANITIZE),plain)
OBJECTS := $(patsubst %,$(BUILD)/%.o,$(wildcard csrc/lt/*.cpp tests/cpp/*.cpp))

SANITIZE_thread := -g1 -fsanitize=thread
SANITIZE_address := -g1 -fsanitize=address,undefined -fno-sanitize-recover=all
COMPILE := -std=c++20 -Wall -Wextra -Wno-missing-field-initializers -D_GLIBCXX_ASSERTIONS \
	-Icsrc -isystem $(CUDA_HOME)/include $(SANITIZE_$(SANITIZE))
LINK := $(foreach folder,lib64 lib,-L$(CUDA_HOME)/$(folder) -Wl,-rpath,$(CUDA_HOME)/$(folder)) \
	-lcublasLt -lcudart -lgtest_main -lgtest -pthread $(SANITIZE_$(SANITIZE))
HAS_GTEST := $(shell $(CXX) $(CXXFLAGS) -std=c++20 -M -include gtest/gtest.h -x c++ /dev/null \
	>/dev/null 2>&1 && echo yes)

.PHONY: run
ifdef HAS_GTEST
run: $(BUILD)/tests-of-lt
	$< --gtest_brief=1
else
run:
	@echo '!!!!!!!!!! GoogleTest is not installed, so the C++ tests DID NOT RUN !!!!!!!!!!' >&2
	@echo 'On Debian and Ubuntu it is the package libgtest-dev.' >&2
	@test "$(CI)" != true
endif

$(BUILD)/tests-of-lt: $(OBJECTS)
	@echo LINK $@
	@$(CXX) $^ $(LDFLAGS) $(LINK) -o $@

$(BUILD)/%.o: % tests/cpp/Makefile
	@echo CXX $<
	@mkdir -p $(@D)
	@$(CXX) $(COMPILE) $(CXXFLAGS) -MMD -MP -c $< -o $@

-include $(OBJECTS:.o=.d)
