# make game              plays examples/love
# make build/moths.love  packs it

.PHONY: game

GAME_FILES := $(filter-out %/pretrain.lua,$(wildcard examples/love/*.lua)) examples/love/brain.safetensors

game:
	@$(SETUP) game $(TOOLS)
	@$(SUBMAKE) -s core
	LUA_CPATH='$(BUILD)/?.so;;' love examples/love

$(BUILD)/moths.love: $(GAME_FILES)
	@mkdir -p $(@D)
	@rm -f $@
	zip -qj $@ $^
