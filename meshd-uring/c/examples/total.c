// Counts to 10,000 with the others. In each round, every participant adds 1 to the total.

#include <inttypes.h>
#include <meshd.h>
#include <stdio.h>

static meshd_code count(meshd_group *group) {
    int64_t *total = meshd_state(group), one = 1;
    meshd_code code = meshd_enter(group, NULL);
    while (code == MESHD_OK && *total < 10000) {
        const meshd_outcome *sum;
        code = meshd_round(group, MESHD_ALL_REDUCE(MESHD_SUM, MESHD_I64), &one, sizeof one, &sum);
        if (code == MESHD_OK) *total += *(const int64_t *)sum->bytes;
    }
    return code == MESHD_OK ? meshd_close(group) : code;
}

int main(void) {
    meshd_spec spec = {.size = sizeof spec, .name = "total", .part_capacity = 8, .state_len = 8};
    meshd_group *group;
    meshd_code code = meshd_join(&spec, &group);
    if (code == MESHD_OK) {
        while ((code = count(group)) == MESHD_EVICTED) {}
    }
    if (code == MESHD_OK) {
        printf("%" PRId64 "\n", *(int64_t *)meshd_state(group));
    } else {
        fprintf(stderr, "total: %s\n", meshd_last_error());
    }
    meshd_leave(group);
    return code != MESHD_OK;
}
