# make paths  saves the graph of examples/paths, and runs it from C in slices of time, and then on a worker.

.PHONY: paths

paths: $(BUILD)/paths $(BUILD)/moth
	$(BUILD)/moth examples/paths/field.lua $(BUILD)/paths.mothgraph
	$< $(BUILD)/paths.mothgraph slices
	$< $(BUILD)/paths.mothgraph worker

$(BUILD)/paths: $(patsubst %.c,$(BUILD)/objects/%.o,$(wildcard examples/paths/*.c)) $(BUILD)/libmoth.a
	@echo 'LINK $@'
	@$(LINK) $(LTO) $^ $(LIBS) -o $@

programs: $(BUILD)/paths
