# Makes the current folder look like the checkout MOTH with the build MOTH_BUILD, for the shell commands of a page.
# They run word for word, but the examples train on the few images in DATA, and the functions below stand in for what
# would take minutes, change the system or leave this machine.

mkdir -p build examples
cp -n "$MOTH"/examples/*.lua examples
ln -s "$MOTH/examples/chat" "$MOTH/examples/text" examples
sed -i "s|/usr/share/datasets/fashion-mnist|$DATA|" examples/idx.lua
ln -s "$MOTH/spec" "$MOTH/src" "$MOTH/tests" .
ln -s "$MOTH_BUILD/moth" "$MOTH_BUILD/moth.so" "$MOTH_BUILD/libmoth.a" build
ln -s "$MOTH_BUILD" build/asan
echo 'local moth = require("moth") moth.nn.Linear(4, 2)(moth.ones({ 4 })):sum():backward()' >train.lua
export HOME="$PWD/home" PATH="$PWD/build:$PATH"
unset MAKEFLAGS MAKELEVEL

refuse() { echo "spec/system/manual/stand_ins.sh: $*" >&2 && exit 1; }

trap 'dead=$(find . -xtype l); [ -z "$dead" ] || refuse "a link leads nowhere: $dead"' EXIT

make() {
    case $* in
    demo) ;; # spec/system/models/fashion_mnist_case.lua runs it
    test) ;; # this is a part of it
    "install PREFIX=$HOME/"*) command make -s -C "$MOTH" -o all "$@" NVCC= BUILD="$MOTH_BUILD" ;;
    BUILD=build/game\ *)
        plan=$(command make -n -C "$MOTH" "$@" BUILD="${MOTH_BUILD#"$MOTH"/}/small")
        case $plan in *LINK*) refuse "this is not the build that 'make small' has made: make $*" ;; esac
        ln -s "$MOTH_BUILD/small" build/game
        ;;
    *) refuse "no test runs: make $*" ;;
    esac
}

sudo() {
    [ "$1 $2" = 'apt-get install' ] || refuse "no test runs: sudo $*"
    shift 2
    for package; do grep -qw -- "$package" "$MOTH/tools/setup.sh" || refuse "no task installs $package"; done
}

# spec/system/kit runs the kit.
tar() {
    [ "$*" = '-xf moth-gpu-kit.tar.xz' ] || refuse "no test runs: tar $*"
    mkdir moth-gpu-kit && ln -s /bin/true moth-gpu-kit/run
}

# The game plays ten seconds at once, gets a click, draws, and ends.
love() {
    printf '%s\n' 'function love.run() for _ = 1, 600 do love.update(1 / 60) end love.mousepressed(9, 9) love.draw()' \
        'return function() return 0 end end' \
        'function love.errorhandler(message) print(message) os.exit(1) end' >>"$1/main.lua"
    echo 'function love.conf(settings) settings.modules.audio = false end' >"$1/conf.lua"
    LUA_CPATH=$LUA_CPATH timeout 60 xvfb-run -a love "$1"
}

cc() { command cc -Wall -Werror "$@"; }

# What comes before -n places the ranks on hosts.
mpirun() {
    while [ "$1" != -n ]; do shift; done
    timeout -k 5 60 mpirun --allow-run-as-root --oversubscribe --bind-to none --host localhost --mca plm_rsh_agent false \
        --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo "$@"
}
