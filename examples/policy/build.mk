# make policy  converts examples/policy/policy.onnx, and runs it from C. The program links no LuaJIT.

.PHONY: policy

policy: $(BUILD)/policy $(BUILD)/moth
	$(BUILD)/moth convert examples/policy/policy.onnx $(BUILD)/policy.mothgraph
	$< $(BUILD)/policy.mothgraph

$(BUILD)/policy: $(BUILD)/objects/examples/policy/main.o $(BUILD)/libmoth.a
	@echo 'LINK $@'
	@$(LINK) $(LTO) $^ $(LIBS) -o $@

programs: $(BUILD)/policy
