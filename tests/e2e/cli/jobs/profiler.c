/* Takes NVTX ranges as Nsight does, by injection, and prints them. */
#include <stdio.h>

#if __has_include(<nvtx3/nvToolsExt.h>)
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

static nvtxDomainHandle_t create(const char *name) {
    fprintf(stderr, "domain %s\n", name);
    return (nvtxDomainHandle_t)stderr;
}

static int push(nvtxDomainHandle_t domain, const nvtxEventAttributes_t *event) {
    return fprintf((FILE *)domain, "push %s\n", event->message.ascii);
}

static int pop(nvtxDomainHandle_t domain) {
    return fprintf((FILE *)domain, "pop\n");
}

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t find);
int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t find) {
    const NvtxExportTableCallbacks *callbacks = find(NVTX_ETID_CALLBACKS);
    NvtxFunctionTable table;
    unsigned size;
    if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size))
        return 0;
    *table[NVTX_CBID_CORE2_DomainCreateA] = (NvtxFunctionPointer)create;
    *table[NVTX_CBID_CORE2_DomainRangePushEx] = (NvtxFunctionPointer)push;
    *table[NVTX_CBID_CORE2_DomainRangePop] = (NvtxFunctionPointer)pop;
    return 1;
}
#endif
