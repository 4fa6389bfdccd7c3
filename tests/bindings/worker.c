// At their first attempts, task 2 fails and task 3 ends the process.

#include <meshd.h>
#include <stdio.h>

int main(void) {
    meshd_worker *worker;
    const meshd_task *task;
    if (meshd_worker_open(NULL, "ours", &worker)) return 1;
    while (!meshd_worker_reserve(worker, -1, &task)) {
        char output[32];
        int len = snprintf(output, sizeof output, "%s/%u ", task->input, task->attempt);
        if (task->attempt == 1 && task->number == 3) return 9;
        bool fails = task->attempt == 1 && task->number == 2;
        if (meshd_worker_complete(worker, fails, fails ? NULL : output, fails ? 0 : len)) break;
    }
    meshd_worker_close(worker);
    return 1;
}
