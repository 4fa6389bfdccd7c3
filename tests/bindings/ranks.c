// A rank of `mesh run -n 3` that makes each kind of call in a fixed group and an elastic one.

#include <meshd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(holds)                                                                \
    if (!(holds)) {                                                                 \
        fprintf(stderr, "line %d: %s: %s\n", __LINE__, #holds, meshd_last_error()); \
        exit(1);                                                                    \
    }

static meshd_call call(uint32_t operation, const meshd_span *input, const meshd_span *output) {
    return (meshd_call){.size = sizeof(meshd_call), .operation = operation, .element = MESHD_OF_I16,
                        .inputs = input, .input_count = 1, .outputs = output, .output_count = 1};
}

int main(void) {
    meshd_rank_spec spec = {.size = sizeof spec, .name = "fixed"};
    meshd_fixed *world, *reversed;
    CHECK(meshd_fixed_join(&spec, &world) == MESHD_OK && meshd_fixed_size(world) == 3);
    uint32_t rank = meshd_fixed_rank(world), order[] = {2, 1, 0}, source;
    CHECK(meshd_fixed_subgroup(world, "reversed", order, 3, &reversed) == MESHD_OK);

    int16_t one = (int16_t)(rank + 2), three[3], cubes[] = {64, 27, 8};
    meshd_span own = {&one, sizeof one}, all = {three, sizeof three};
    meshd_call gather = call(MESHD_CALL_ALL_GATHER, &own, &all);
    CHECK(meshd_fixed_run(reversed, &gather) == MESHD_OK && three[0] == 4 && three[2] == 2);
    meshd_call product = call(MESHD_CALL_REDUCE_SCATTER, &all, &own);
    product.reduction = MESHD_REDUCE_PRODUCT;
    CHECK(meshd_fixed_run(world, &product) == MESHD_OK && one == cubes[rank]);

    meshd_call receive = call(MESHD_CALL_RECEIVE, &own, &all), send = call(MESHD_CALL_SEND, &own, &all);
    meshd_pending *pending;
    size_t len;
    receive.rank = MESHD_ANY_RANK, send.rank = (rank + 1) % 3;
    CHECK(meshd_fixed_start(world, &receive, &pending) == MESHD_OK);
    CHECK(meshd_fixed_run(world, &send) == MESHD_OK);
    CHECK(meshd_pending_wait(pending, &source, &len) == MESHD_OK && source == (rank + 2) % 3 && len == 2);
    send.operation = 99;
    CHECK(meshd_fixed_run(world, &send) == MESHD_INVALID && meshd_fixed_run(world, NULL) == MESHD_INVALID);

    meshd_elastic *replicas;
    spec.name = "elastic";
    CHECK(meshd_elastic_join(&spec, &one, sizeof one, &replicas) == MESHD_OK);
    CHECK(*(int16_t *)meshd_elastic_state(replicas) == 64);
    if (rank == 1) _Exit(0);
    meshd_call sum = call(MESHD_CALL_ALL_REDUCE, &own, &own), barrier = call(MESHD_CALL_BARRIER, &own, &own);
    const uint32_t *ranks;
    CHECK(meshd_elastic_run(replicas, &sum, &ranks, &len) == MESHD_OK && one == 72 && len == 2 && ranks[1] == 2);
    CHECK(meshd_fixed_run(world, &barrier) == MESHD_RANK_LOST && strstr(meshd_last_error(), "rank "));
    CHECK(meshd_elastic_leave(replicas) == MESHD_OK);
    meshd_fixed_leave(reversed);
    meshd_fixed_leave(world);
    puts("done");
}
