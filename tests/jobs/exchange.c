// A PMIx client. With the argument "late", rank 1 stays away from a fence that has a time limit.

#include <pmix.h>
#include <stdio.h>

#define CHECK(call) do { pmix_status_t status = call; if (status) return printf("%s: %d\n", #call, status), 1; } while (0)

static pmix_proc_t me;

static int publish(const char *key, uint32_t number) {
    pmix_value_t value = {.type = PMIX_UINT32, .data.uint32 = number};
    CHECK(PMIx_Put(PMIX_GLOBAL, key, &value));
    return PMIx_Commit();
}

static long look_up(pmix_rank_t rank, const char *key) {
    pmix_proc_t whose = me;
    pmix_value_t *value;
    whose.rank = rank;
    if (PMIx_Get(&whose, key, NULL, 0, &value)) return -1;
    return value->type == PMIX_UINT16 ? value->data.uint16 : value->data.uint32;
}

int main(int argc, char **argv) {
    pmix_info_t collect, timeout;
    PMIx_Info_load(&collect, PMIX_COLLECT_DATA, &(bool){true}, PMIX_BOOL);
    PMIx_Info_load(&timeout, PMIX_TIMEOUT, &(int){1}, PMIX_INT);
    CHECK(PMIx_Init(&me, NULL, 0));
    if (argc > 1 && !strcmp(argv[1], "late")) {
        if (me.rank == 0) printf("timed out: %d\n", PMIx_Fence(NULL, 0, &timeout, 1) == PMIX_ERR_TIMEOUT);
        return PMIx_Finalize(NULL, 0);
    }
    pmix_rank_t size = look_up(PMIX_RANK_WILDCARD, PMIX_JOB_SIZE), next = (me.rank + 1) % size;

    CHECK(publish("fetched", 100 + me.rank));
    CHECK(PMIx_Fence(NULL, 0, NULL, 0));
    long fetched = look_up(next, "fetched");
    CHECK(publish("collected", 200 + me.rank));
    CHECK(PMIx_Fence(NULL, 0, &collect, 1));
    if (me.rank < 2) {
        pmix_proc_t pair[2] = {me, me};
        pair[1].rank = 1 - me.rank;
        CHECK(PMIx_Fence(pair, 2, NULL, 0));
    }
    printf("rank %u of %u, local %ld, fetched %ld, collected %ld\n", me.rank, size,
           look_up(me.rank, PMIX_LOCAL_RANK), fetched, look_up(next, "collected"));
    return PMIx_Finalize(NULL, 0);
}
