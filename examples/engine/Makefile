# Builds against an installed Moth; run it as ./engine step.lua. In the checkout, `make engine` does both.
CFLAGS ?= -O2

engine: $(wildcard *.[ch])
	$(CC) $(CFLAGS) -pthread *.c $$(pkg-config --cflags --libs moth luajit) -Wl,-rpath,$$(pkg-config --variable=libdir moth) -o $@
