/* An NCCL that is not Braid. */
int ncclGetVersion(int *version);

int ncclGetVersion(int *version) {
    *version = 21903;
    return 0;
}
