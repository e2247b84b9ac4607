#!/bin/sh
# Prints the C source of the table in src/lua/scripts.h, for the Lua files given. They go in as text, because
# bytecode would tie the library to one version of LuaJIT. Lines of comment are emptied, to shorten start-up.
set -eu

echo '#include "lua/scripts.h"'
i=0
for file; do
    echo "static const unsigned char text$((i += 1))[] = {"
    sed -E 's/^ *--[- ].*//' "$file" | od -An -v -tu1 | sed 's/[0-9][0-9]*/&,/g'
    echo '};'
done

echo 'const script embedded_scripts[] = {'
i=0
for file; do
    path="moth/${file#lua/}"
    module=$(echo "$path" | sed 's|/init\.lua$||; s|\.lua$||; s|/|.|g')
    i=$((i + 1))
    echo "    {\"$module\", \"=$path\", text$i, sizeof text$i},"
done
echo '    {0},'
echo '};'
