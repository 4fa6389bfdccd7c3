// Preloaded into a daemon, this holds each start of a process for as long as the file $HOLD is there,
// as a slow disk would. It makes $HOLD.reached once it holds one.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int posix_spawnp(pid_t *pid, const char *file, const posix_spawn_file_actions_t *actions,
                 const posix_spawnattr_t *attributes, char *const arguments[], char *const variables[]) {
    char reached[4096];
    snprintf(reached, sizeof reached, "%s.reached", getenv("HOLD"));
    while (access(getenv("HOLD"), F_OK) == 0) {
        close(open(reached, O_CREAT | O_WRONLY | O_CLOEXEC, 0600));
        usleep(1000);
    }
    __typeof__(posix_spawnp) *real = dlsym(RTLD_NEXT, "posix_spawnp");
    return real(pid, file, actions, attributes, arguments, variables);
}
