/* A simulation that starts and ends MPI itself, and runs a script in between, with a message of its own under
 * way. usage: host CODE */
#include "moth.h"

#include <lauxlib.h>
#include <lua.h>
#include <lualib.h>
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
    int rank, size, heard = -1;
    MPI_Request hearing;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Irecv(&heard, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &hearing);

    lua_State *L = luaL_newstate();
    luaL_openlibs(L);
    lua_pushcfunction(L, luaopen_moth);
    lua_call(L, 0, 0);
    if (argc != 2 || luaL_dostring(L, argv[1]))
        printf("rank %d: %s\n", rank, lua_tostring(L, -1));
    lua_close(L);

    MPI_Send(&rank, 1, MPI_INT, (rank + 1) % size, 0, MPI_COMM_WORLD);
    MPI_Wait(&hearing, MPI_STATUS_IGNORE);
    printf("rank %d heard %d\n", rank, heard);
    return MPI_Finalize();
}
