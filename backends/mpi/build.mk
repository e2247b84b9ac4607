# The collectives, $(BUILD)/libmoth_mpi.so, where Open MPI is found; and $(BUILD)/libmoth_nccl.so, where the CUDA Toolkit
# has NCCL too. MPI= leaves both out, and NCCL= the second.

MPI ?= $(if $(filter mpi,$(BACKENDS)),$(shell $(PKG_CONFIG) --exists ompi-c 2>/dev/null && echo ompi-c))
# Through PMIx, Open MPI's launcher tells which ranks have ended.
PMIX ?= $(shell $(PKG_CONFIG) --atleast-version=4 pmix 2>/dev/null && echo pmix)
MPI_CFLAGS = $(patsubst -I%,-isystem %,$(shell $(PKG_CONFIG) --cflags $(MPI) $(PMIX))) $(if $(PMIX),-DWITH_PMIX)
MPI_LIBS = $(shell $(PKG_CONFIG) --libs $(MPI) $(PMIX))
NCCL ?= $(or $(EMULATE_CUDA),$(if $(NVCC),$(firstword $(wildcard $(CUDA_HEADERS)/nccl.h /usr/include/nccl.h))))

MPI_OBJECTS := $(patsubst %,$(BUILD)/objects/backends/mpi/%.o,library transfer watch world)
MPI_LIBRARIES := $(if $(MPI),$(BUILD)/libmoth_mpi.so $(if $(NCCL),$(BUILD)/libmoth_nccl.so))

.PHONY: mpi mpi-programs
all: mpi
mpi: $(MPI_LIBRARIES)
	@$(if $(MPI),,$(if $(filter mpi,$(BACKENDS)),echo 'The collectives are left out: there is no Open MPI.'))

$(MPI_OBJECTS): LTO =
$(MPI_OBJECTS): private LANGUAGE += $(MPI_CFLAGS)
tidy/backends/mpi/% tidy/tests/mpi/%: LANGUAGE += $(MPI_CFLAGS)
tidy/tests/cuda/nccl/%: EMULATED_LANGUAGE += $(MPI_CFLAGS) -DOMPI_SKIP_MPICXX

# It is never unloaded, since it ends MPI as the process exits. It seeks libmoth_nccl.so beside itself.
$(BUILD)/libmoth_mpi.so: $(MPI_OBJECTS)
	@echo 'LINK $@'
	@$(LINK) -shared '-Wl,-z,nodelete,-rpath,$$ORIGIN' $^ $(MPI_LIBS) $(LIBS) -o $@

ifdef EMULATE_CUDA
NCCL_OPTIONS = -Itests/cuda/include $(MPI_CFLAGS) -DOMPI_SKIP_MPICXX -L$(BUILD) '-Wl,-rpath,$$ORIGIN' -lmoth_cuda $(MPI_LIBS)
$(BUILD)/libmoth_nccl.so: tests/cuda/nccl/collectives.cpp $(BUILD)/libmoth_cuda.so
else
NCCL_OPTIONS = $(addprefix -isystem ,$(CUDA_HEADERS)) $(CUDA_PATHS) -Wl,-z,defs -lnccl -lcudart
endif

$(BUILD)/libmoth_nccl.so: backends/mpi/nccl.cpp $(wildcard backends/mpi/*.h)
	@echo 'CXX $<'
	@$(CXX) -std=c++17 -Isrc $(CXX_WARNINGS) -fPIC -shared $(CFLAGS) $(LDFLAGS) $(filter %.cpp,$^) $(NCCL_OPTIONS) -o $@

# What spec/system/distributed runs.
mpi-programs: $(BUILD)/moth $(BUILD)/tests/mpi/host mpi

$(BUILD)/tests/mpi/host: tests/mpi/host.c $(BUILD)/libmoth.so
	@mkdir -p $(@D)
	@echo 'CC $<'
	@$(LINK) $(LANGUAGE) $(WARNINGS) $(MPI_CFLAGS) $< -L$(BUILD) -Wl,-rpath,$(abspath $(BUILD)) -lmoth $(MPI_LIBS) \
		$(LUAJIT_LIBS) -o $@
