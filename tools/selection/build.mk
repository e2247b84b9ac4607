# What a build keeps. docs/installing.md explains these variables, and src/base/build.h how the source follows them.
# tools/cmake/selection.cmake makes the same choices, from the lists here.

SMALL =
IS_SMALL := $(filter-out 0 no,$(SMALL))

OPS = all
DTYPES = all
BACKENDS = $(if $(IS_SMALL),cpu,$(ALL_BACKENDS))
BLAS = $(if $(IS_SMALL),no,yes)
SIMD = $(if $(IS_SMALL),portable,$(ALL_SIMD))
SCRIPTS = $(if $(IS_SMALL),core,all)
GRAPHS = $(if $(filter-out all,$(SCRIPTS)),no,yes)

include tools/selection/needs.mk

ALL_DTYPES := bool uint8 int8 int32 int64 float16 bfloat16 float32 float64
ALL_BACKENDS := cpu sparse cuda mpi
ALL_SIMD := portable $(if $(filter x86_64-%,$(MACHINE)),avx2 avx512)

# $(call check,VARIABLE,CHOICES,HINT)
check = $(foreach word,$(filter-out $2,$($1)),$(error $1 cannot be '$(word)'; $(or $3,it takes $2)))
$(call check,OPS,all $(ALL_OPS),docs/ops.md lists the ops)
$(call check,DTYPES,all $(ALL_DTYPES))
$(call check,BACKENDS,meta $(ALL_BACKENDS))
$(call check,SIMD,$(ALL_SIMD))
$(call check,SCRIPTS,all core none)
$(foreach switch,SMALL BLAS GRAPHS,$(call check,$(switch),yes no 1 0))
$(if $(filter cpu,$(BACKENDS)),,$(error BACKENDS must have cpu, where every tensor is made and read))
$(if $(filter 1,$(words $(SCRIPTS))),,$(error SCRIPTS takes one of all, core and none))
$(if $(DTYPES),,$(error DTYPES needs at least one dtype))

HAS_BLAS := $(filter yes 1,$(BLAS))
HAS_GRAPHS := $(filter yes 1,$(GRAPHS))
SIMD_LEVELS := $(sort portable $(SIMD))

# $(call closure,FUNCTION,WORDS): the words, and all that the function leads to from them.
closure = $(if $2,$(call closure,$1,$(filter-out $2 $3,$(sort $(call $1,$2))),$2 $3),$(sort $3))

# ---- Ops ----

# What it takes to make, move and read a tensor.
BASE_OPS := empty zeros ones full tensor to clone contiguous copy_ fill_ select item totable
# The ops that shape rules and native handlers call, or whose loops a kernel runs, which no mode sees.
INNER.index := nonzero
INNER.index_put := index
INNER.linalg_pinv := div linalg_eigh linalg_svd matmul
INNER.pad := index_select
INNER.recurrence := mul relu sigmoid sub tanh
INNER.recurrence_backward := mul relu_backward sigmoid_backward sub tanh tanh_backward
INNER.scatter_add := gather
INNER.to_sparse := sparse_coo
INNER.sparse_coo = $(filter $(ALL_OPS),$(subst ",,$(shell grep -oh '"[a-z_]*"' backends/sparse/*.[ch])))

needed_by = $(foreach op,$1,$(NEEDS.$(op)) $(INNER.$(op)))
KEPT_OPS := $(if $(filter all,$(OPS)),$(ALL_OPS),$(call closure,needed_by,$(sort $(OPS) $(BASE_OPS))))
# Sparse ops compute on indices, and composites widen 16-bit floats.
KEPT_DTYPES := $(sort $(DTYPES) $(if $(filter sparse_coo,$(KEPT_OPS)),bool int64) \
	$(if $(filter %float16,$(DTYPES)),float32))

# ---- Scripts ----

LUA_FILES := $(sort $(shell find lua -name '*.lua'))
files_of = $(foreach name,$(subst .,/,$1),$(filter lua/$(name).lua lua/$(name)/init.lua,$(LUA_FILES)))
# The files that these require as they load, and the modules that they name at all.
loaded_by = $(call files_of,$(shell sed -n 's/^\(local .* = \|  [a-z_]* = \)\?require("moth\.\([a-z_.]*\)").*/\2/p' $1))
named_by = $(shell grep -oh '"moth\.[a-z_.]*[a-z]"' $1 | sed 's/"moth\.\|"//g')

ifeq ($(SCRIPTS),core)
HAS_COMPOSITES := $(filter $(SCRIPTED_OPS),$(KEPT_OPS))
CORE_MODULES := init internal.left_out cli.launcher internal.format internal.plugins
EMBEDDED := $(call closure,loaded_by,$(call files_of,$(CORE_MODULES)) \
	$(if $(HAS_COMPOSITES),$(filter lua/builtins/%,$(LUA_FILES))))
OTHER_MODULES := $(sort $(call named_by,$(EMBEDDED)) \
	$(subst /,.,$(basename $(patsubst lua/%,%,$(wildcard lua/modes/* lua/wrappers/*)))))
LEFT_OUT_MODULES := $(foreach name,$(filter-out builtins,$(OTHER_MODULES)), \
	$(if $(filter-out $(EMBEDDED),$(call files_of,$(name))),$(name)))
else
EMBEDDED := $(if $(filter all,$(SCRIPTS)),$(LUA_FILES))
endif

# ---- What the compiler is told ----

SCRIPT_SOURCES := src/lua/%
GRAPH_SOURCES := src/graph/% src/lua/graph% backends/cpu/fuse/%
SPARSE_SOURCES := backends/sparse/%
BLAS_SOURCES := backends/cpu/blas.c backends/cpu/linalg/lapack.c
LEFT_OUT_SOURCES := $(if $(EMBEDDED),,$(SCRIPT_SOURCES)) $(if $(HAS_GRAPHS),,$(GRAPH_SOURCES)) \
	$(if $(filter sparse,$(BACKENDS)),,$(SPARSE_SOURCES)) $(if $(HAS_BLAS),,$(BLAS_SOURCES))

upper = $(shell echo $1 | tr a-z A-Z)
comma := ,
SELECTION := $(strip \
	$(patsubst %,-DBUILD_WITH_%,$(filter-out portable,$(SIMD_LEVELS))) \
	$(patsubst %,-DBUILD_WITHOUT_%,$(filter-out $(BACKENDS),$(ALL_BACKENDS))) \
	$(if $(HAS_BLAS),,-DBUILD_WITHOUT_BLAS) $(if $(HAS_GRAPHS),,-DBUILD_WITHOUT_GRAPHS) \
	$(if $(filter all,$(OPS)),,'-DBUILD_OPS(X,text)=$(foreach op,$(KEPT_OPS),X(text$(comma)"$(op)") ||) 0') \
	$(if $(filter all,$(DTYPES)),,'-DBUILD_DTYPES=($(patsubst %,1 << MOTH_% |,$(call upper,$(KEPT_DTYPES))) 0)') \
	$(if $(filter core,$(SCRIPTS)),'-DBUILD_LEFT_OUT_MODULES="$(LEFT_OUT_MODULES)"' \
		'-DBUILD_LEFT_OUT_COMPOSITES="$(if $(HAS_COMPOSITES),,$(SCRIPTED_OPS))"'))

SECTIONS := -ffunction-sections -fdata-sections
DROP_UNUSED := -Wl,--gc-sections $(if $(IS_SMALL),-s -z noseparate-code)

# A Lua error unwinds through the binding's frames, and through no others.
ifneq ($(IS_SMALL),)
$(BUILD)/objects/%.o: UNWINDING = $(if $(filter src/lua/% src/launcher/% tests/%,$<),,-fno-asynchronous-unwind-tables -fno-unwind-tables)
# GCC also writes tables for every function that follows one of the binding's in a partition.
$(BUILD)/objects/moth.o: private LTO := $(if $(LTO),$(LTO) -flto-partition=1to1)
endif

# Objects depend on this file, which changes with the selection.
SELECTED := $(BUILD)/objects/selection
SELECTED_NOW := $(strip $(SELECTION) $(SCRIPTS) $(IS_SMALL))
ifneq ($(file <$(SELECTED)),$(SELECTED_NOW))
.PHONY: $(SELECTED)
endif

.DEFAULT_GOAL := all

$(SELECTED):
	$(shell mkdir -p $(@D))$(file >$@,$(SELECTED_NOW))
