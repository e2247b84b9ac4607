# Moth beside PyTorch, and the native programs that the benchmark runs.

.PHONY: bench bench-cuda bench-programs

bench:
	@$(SETUP) bench $(TOOLS)
	@$(SUBMAKE) -s core mpi bench-programs
	@$(BUILD)/moth bench/run.lua $(BUILD)/moth $(TOOLS)/torch/bin/python '$(ONLY)'

# PYTHON has a PyTorch that was built for CUDA.
PYTHON ?= python3
bench-cuda:
	@$(SETUP) demo $(TOOLS)
	@$(SUBMAKE) -s all
	@$(BUILD)/moth bench/run_gpu.lua $(BUILD)/moth $(PYTHON) '$(ONLY)'

bench-programs: $(addprefix $(BUILD)/bench/,loops typed_add torch_add)

# The loops that compiled steps are measured against. On x86, the estimates of roots that -ffast-math uses are slower.
EXACT_ROOTS = $(if $(filter x86_64%,$(shell $(CC) -dumpmachine)),-mno-recip)

$(BUILD)/bench/loops: bench/loops.c bench/best.h
	@mkdir -p $(@D)
	@$(CC) -std=c11 -D_GNU_SOURCE $(WARNINGS) -O3 -march=native -ffast-math $(EXACT_ROOTS) $< -lm -o $@

# Each side of bench/typed.lua. TORCH is a conda environment with PyTorch.
TORCH ?= $(abspath $(TOOLS))/torch

$(BUILD)/bench/typed_add: bench/typed_add.c bench/best.h $(BUILD)/libmoth.so
	@mkdir -p $(@D)
	@$(CC) $(LANGUAGE) $(WARNINGS) $(CFLAGS) $< -L$(BUILD) -Wl,-rpath,$(abspath $(BUILD)) -lmoth -o $@

$(BUILD)/bench/torch_add: bench/torch_add.cpp bench/best.h
	@mkdir -p $(@D)
	@$(CXX) -std=c++17 -O2 -isystem $(TORCH)/include $< -L$(TORCH)/lib -Wl,-rpath,$(TORCH)/lib -ltorch_cpu -lc10 \
		-Wl,--allow-shlib-undefined -o $@
