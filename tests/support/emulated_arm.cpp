// The aarch64 side of emulated_arm.py: calls functions for a parent process, on that process's memory.
//
// The parent's addresses mean nothing here, so the first use of one faults. The handler then maps a copy of the parent's
// memory at that very address. After the call, what has changed is written back and the copies are dropped.
#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include <mutex>
#include <vector>

namespace {

constexpr size_t PAGE = 4096, CHUNK = 16 * PAGE;

struct Copy {
    uintptr_t address;
    size_t size;
};

int parent_memory, originals;  // the second file has copy i, as it was read, at i * CHUNK
std::vector<Copy> copies;
std::mutex copying;
uint64_t buffer[CHUNK / 8];

[[noreturn]] void fail(const char* what, uintptr_t address) {
    fprintf(stderr, "%s at %#zx\n", what, address);
    _exit(1);
}

bool fetch(uintptr_t address, size_t size) {
    address -= address % size;
    if (pread(parent_memory, buffer, size, address) != ssize_t(size)) return false;
    const off_t place = copies.size() * CHUNK;
    // The mapping appears with its contents, so that no other thread sees it empty.
    if (pwrite(originals, buffer, size, place) != ssize_t(size) ||
        mmap((void*)address, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, originals, place) == MAP_FAILED)
        fail("cannot copy the memory", address);
    copies.push_back({address, size});
    return true;
}

void on_fault(int, siginfo_t* fault, void*) {
    const uintptr_t address = (uintptr_t)fault->si_addr;
    std::lock_guard lock(copying);
    unsigned char resident;
    if (!mincore((void*)(address - address % PAGE), PAGE, &resident)) {
        for (size_t i = copies.size(); i--;)
            if (address - copies[i].address < copies[i].size) return;  // another thread has just fetched it
    } else if (fetch(address, CHUNK) || fetch(address, PAGE)) {
        return;
    }
    fail("segmentation fault", address);
}

// Only the words that differ are written, since the parent has gone on using their neighbours.
void write_back() {
    for (size_t i = 0; i < copies.size(); i++) {
        const auto [address, size] = copies[i];
        const uint64_t* now = (const uint64_t*)address;
        if (pread(originals, buffer, size, i * CHUNK) != ssize_t(size)) fail("cannot compare the memory", address);
        for (size_t first = 0, end; first < size / 8; first = end + 1) {
            for (end = first; end < size / 8 && now[end] != buffer[end];) end++;
            if (end > first && pwrite(parent_memory, now + first, 8 * (end - first), address + 8 * first) < 0)
                fail("cannot write the memory", address);
        }
        munmap((void*)address, size);
    }
    copies.clear();
}

void answer(uint64_t value) {
    if (write(STDOUT_FILENO, &value, sizeof value) != sizeof value) _exit(1);
}

}  // namespace

// glibc clears memory with DC ZVA, and qemu 7.2 cannot resume that instruction after a fault. So the faults come
// first. The kernels get this memset in place of glibc's.
extern "C" void* memset(void* to, int value, size_t size) noexcept {
    static const auto original = (void* (*)(void*, int, size_t))dlsym(RTLD_NEXT, "memset");
    for (uintptr_t at = (uintptr_t)to; at < (uintptr_t)to + size; at += PAGE - at % PAGE) *(volatile char*)at;
    return original(to, value, size);
}

// Announces dlopen and dlsym. Each request is then a function and two arguments, and is answered by its result.
int main(int, char** argv) {
    parent_memory = atoi(argv[1]), originals = memfd_create("originals", 0);
    copies.reserve(1 << 20);  // the handler may interrupt malloc, so it must not allocate
    struct sigaction action = {};
    action.sa_sigaction = on_fault, action.sa_flags = SA_SIGINFO;
    sigaction(SIGSEGV, &action, nullptr);
    answer((uint64_t)dlopen), answer((uint64_t)dlsym);
    for (uint64_t request[3]; read(STDIN_FILENO, request, sizeof request) == sizeof request;) {
        const uint64_t result = ((uint64_t (*)(uint64_t, uint64_t))request[0])(request[1], request[2]);
        write_back();
        answer(result);
    }
}
