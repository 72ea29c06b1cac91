/* A client of Slurm's libpmi2. Each rank publishes its number, and the first reads them all. */
#include <slurm/pmi2.h>
#include <stdio.h>
#include <stdlib.h>

static void must(int status) {
    if (status != PMI2_SUCCESS) exit(1);
}

int main(void) {
    int spawned, size, rank, application, length, found;
    char job[256], key[16], value[PMI2_MAX_VALLEN];
    must(PMI2_Init(&spawned, &size, &rank, &application));
    must(PMI2_Job_GetId(job, sizeof job));
    sprintf(key, "k%d", rank);
    sprintf(value, "a;b=%d", rank);
    must(PMI2_KVS_Put(key, value));
    must(PMI2_KVS_Fence());
    for (int each = 0; rank == 0 && each < size; each++) {
        sprintf(key, "k%d", each);
        must(PMI2_KVS_Get(job, PMI2_ID_NULL, key, value, sizeof value, &length));
        printf("%s ", value);
    }
    must(PMI2_Info_GetJobAttr("PMI_process_mapping", value, sizeof value, &found));
    if (rank == 0 && found) puts(value);
    return PMI2_Finalize();
}
