# One archive that tests and measures the CUDA backend, on a machine that has only CUDA and PyTorch.

.PHONY: gpu-kit

KIT = $(BUILD)/moth-gpu-kit

gpu-kit:
	@$(if $(NVCC)$(EMULATE_CUDA),,$(error the kit needs the CUDA Toolkit's nvcc))$(SETUP) gpu-kit $(TOOLS)
	@$(SUBMAKE) $(KIT).tar.xz

$(KIT).tar.xz: $(KIT)/run
	@echo 'TAR $@'
	@tar -C $(@D) --owner=0 --group=0 -cJf $@ $(notdir $(KIT))

KIT_PROGRAMS = $(addprefix $(BUILD)/,moth libmoth.so libmoth_cuda.so tests/cuda/host_test) $(FFT_LIBRARY)
$(KIT)/run: $$(KIT_PROGRAMS) $(wildcard tools/gpu_kit/* tools/test.sh bench/* spec/support/* spec/matrix/* spec/system/cuda/*)
	@echo 'KIT $(@D)'
	@tools/gpu_kit/gather.sh $(@D) $(BLAS_FOLDER:/=)/libopenblas.so.0 $(BUILD) $(KIT_PROGRAMS:$(BUILD)/%=%)
