// Runs a CUDA grid on the host: clusters one after the other, in shuffled order, threads as fibres.
// Global accesses must be aligned and inside a known tensor; shared memory ends at a guard page.

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#if !defined(__x86_64__)
#include <ucontext.h>
#endif

namespace {

enum Status {
  DONE, BAD_INDEX, MISALIGNED, OUT_OF_BOUNDS, DEADLOCK, EARLY_REMOTE_WRITE, BAD_PROBABILITY
};

#if defined(__x86_64__)
// swapcontext makes a system call on each switch, which would be most of the running time.
struct Context { void* stack; };
extern "C" void switch_context(Context* from, Context* to);
asm(R"(
.text
switch_context:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");
void prepare(Context& context, char* stack, size_t size, void (*start)()) {
  void** top = (void**)(stack + size) - 8;
  top[6] = (void*)start;
  context.stack = top;
}
#else
using Context = ucontext_t;
void switch_context(Context* from, Context* to) { swapcontext(from, to); }
void prepare(Context& context, char* stack, size_t size, void (*start)()) {
  getcontext(&context);
  context.uc_stack = {stack, 0, size};
  makecontext(&context, start, 0);
}
#endif

struct Barrier {
  int waiting = 0;
  long generation = 0;
  long arrive(int members) {
    const long own = generation;
    if (++waiting == members) waiting = 0, ++generation;
    return own;
  }
};
struct Copy { void* to; const void* from; int bytes; long group; };
// A wgmma runs only when it is waited for, so an operand that was released too early has changed.
enum Type { F16, BF16, E4M3, E5M2, I8 };
struct Matrix { uint64_t descriptor; int type; bool is_turned; };
struct Wgmma { float* sums; int n; bool adds, is_shared; Matrix a, b; uint32_t left[2][8]; long group; };
struct Box { char* to; const int64_t* map; int place[4]; };
// TMA spoils its target at once, and fills it only when a thread waits for that.
struct Mbarrier { Barrier phases; int arrivals, pending; long bytes; std::vector<Box> boxes; };
struct Fibre {
  Context context;
  int thread, rank;
  bool done = false;
  Barrier* blocked_on = nullptr;
  long until_after = 0, cluster_generation = 0, cluster_waits = 0, accesses = 0, copy_groups = 0;
  std::vector<Copy> copies;
  std::vector<Wgmma> wgmmas;
  long wgmma_groups = 0;
};
struct Warp { Barrier barrier; uint32_t words[2][32], lines[2][32][8]; };
struct Range { uintptr_t begin, end; };

constexpr size_t STACK = 256 << 10, SHARED = 256 << 10, PAGE = 64 << 10;

struct Machine {
  void (*kernel)(const void*);
  const void* parameters;
  int threads, cluster, shared_bytes, first_block;
  const Range* ranges;
  int range_count;
  std::vector<Fibre> fibres;
  std::vector<Warp> warps;
  std::vector<Barrier> blocks;
  std::vector<char*> shared;
  Barrier whole_cluster, named[8 * 16];
  bool votes[16] = {};
  std::map<void*, Mbarrier> mbarriers;
  Context scheduler;
  Fibre* current;
  Status status = DONE;
  long *counts, recorded = 0;
  std::set<std::tuple<int, long, uintptr_t>> sectors;  // by warp and by the access's number
};
thread_local Machine* m;

void yield() { switch_context(&m->current->context, &m->scheduler); }
void stop(Status status) { m->status = status, yield(); }
void wait(Barrier& barrier, long generation) {
  m->current->blocked_on = &barrier, m->current->until_after = generation;
  yield();
}
void start() {
  m->kernel(m->parameters);
  m->current->done = true;
  yield();
}

void run_cluster(std::mt19937& random, char* stacks) {
  const int count = m->threads * m->cluster;
  m->fibres.assign(count, {});
  m->warps.assign(count / 32, {});
  m->blocks.assign(m->cluster, {});
  m->whole_cluster = {};
  std::fill_n(m->named, 8 * 16, Barrier{});
  m->mbarriers.clear();
  std::vector<Fibre*> alive;
  for (int i = 0; i < count; ++i) {
    Fibre& fibre = m->fibres[i];
    fibre.thread = i % m->threads, fibre.rank = i / m->threads;
    prepare(fibre.context, stacks + i * STACK, STACK, start);
    alive.push_back(&fibre);
  }
  while (!alive.empty()) {
    // One warp at a time runs as far as it can, so warps drift as far apart as barriers allow.
    std::vector<int> order(count / 32);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random);
    bool progress = false;
    for (const int warp : order) {
      for (bool moved = true; moved;) {
        moved = false;
        const int scramble = random() % 32;
        for (int lane = 0; lane < 32; ++lane) {
          Fibre& fibre = m->fibres[warp * 32 + (lane ^ scramble)];
          if (fibre.done || (fibre.blocked_on && fibre.blocked_on->generation <= fibre.until_after)) continue;
          fibre.blocked_on = nullptr, m->current = &fibre, moved = progress = true;
          switch_context(&m->scheduler, &fibre.context);
          if (m->status) return;
        }
      }
    }
    alive.erase(std::remove_if(alive.begin(), alive.end(), [](Fibre* f) { return f->done; }), alive.end());
    if (!progress) return void(m->status = DEADLOCK);
  }
  m->counts[1] += m->sectors.size();
  m->sectors.clear();
}

char* swizzled(uint32_t offset) { return m->shared[m->current->rank] + (offset ^ (offset >> 3 & 0x70)); }

float element(const void* at, int type) {
  const uint8_t byte = *(const uint8_t*)at;
  if (type == I8) return int8_t(byte);
  if (type == E4M3) {
    const float size = byte & 0x78 ? (8 + (byte & 7)) * float(1 << (byte >> 3 & 15)) / 1024 : (byte & 7) / 512.0f;
    return (byte & 0x7f) == 0x7f ? __builtin_nanf("") : byte & 0x80 ? -size : size;
  }
  const uint16_t bits = type == E5M2 ? byte << 8 : *(const uint16_t*)at;
  const uint32_t wide = uint32_t(bits) << 16;
  float value;
  _Float16 half;
  std::memcpy(&value, &wide, 4), std::memcpy(&half, &bits, 2);
  return type == BF16 ? value : float(half);
}

float element(const Matrix& x, int side, int k) {
  const uint32_t start = x.descriptor, panel_bytes = x.descriptor >> 32;
  const uint32_t at = x.is_turned ? side / 64 * panel_bytes + k * 128 + side % 64 * 2 : side * 128 + k * (x.type < E4M3 ? 2 : 1);
  return element(swizzled(start + at), x.type);
}

void end_phase_if_complete(Mbarrier& barrier) {
  if (!barrier.pending && !barrier.bytes) barrier.pending = barrier.arrivals, ++barrier.phases.generation;
}

char* in_block(const void* at, int rank) { return m->shared[rank] + ((const char*)at - m->shared[m->current->rank]); }

// A tensor map is left as its description: see native/launches.h. A negative word means no pointer.
void land(const Box& box) {
  const int64_t* const map = box.map;
  const char* const start = (const char*)((map[0] < 0 ? 0 : ((const int64_t*)m->parameters)[map[0]]) + map[1]);
  for (int line = 0; line < map[9]; ++line) {
    for (int column = 0; column < 64; column += 8) {
      const int64_t at[4] = {box.place[0] + column, box.place[1] + line, box.place[2], box.place[3]};
      char* const to = swizzled(box.to - m->shared[m->current->rank] + line * 128 + column * 2);
      const char* const from = start + at[0] * 2 + at[1] * map[6] + at[2] * map[7] + at[3] * map[8];
      if (at[2] >= map[4] || at[3] >= map[5]) stop(OUT_OF_BOUNDS);
      const size_t bytes = 2 * std::clamp<int64_t>(map[2] - at[0], 0, 8);
      const auto holds = [&](Range r) { return r.begin <= uintptr_t(from) && uintptr_t(from) + bytes <= r.end; };
      const bool is_inside = at[0] < map[2] && at[1] < map[3];
      if (is_inside && uintptr_t(from) % 16) stop(MISALIGNED);
      if (is_inside && std::none_of(m->ranges, m->ranges + m->range_count, holds)) stop(OUT_OF_BOUNDS);
      std::memset(to, 0, 16);
      if (is_inside) std::memcpy(to, from, bytes);
    }
  }
}

void run(const Wgmma& op) {
  const int thread = m->current->thread, top = thread % 128 / 32 * 16 + thread % 32 / 4;
  const int depth = op.a.type < E4M3 ? 16 : 32;
  float left[2][32];
  for (int r = 0; r < 2; ++r) {
    for (int k = 0; k < depth; ++k)
      left[r][k] = op.is_shared ? element(op.a, top + 8 * r, k) : element((char*)op.left[r] + 2 * k, op.a.type);
  }
  for (int j = 0; j < op.n / 4; ++j) {
    float right[32];
    for (int k = 0; k < depth; ++k) right[k] = element(op.b, j / 2 * 8 + thread % 4 * 2 + j % 2, k);
    for (int r = 0; r < 2; ++r) {
      float* const to = op.sums + j / 2 * 4 + 2 * r + j % 2;
      float sum = op.adds && op.a.type != I8 ? *to : 0.0f;
      for (int k = 0; k < depth; ++k) sum += left[r][k] * right[k];
      int whole = 0;
      if (op.a.type == I8 && op.adds) std::memcpy(&whole, to, 4);
      if (op.a.type == I8) whole += int(sum), std::memcpy(&sum, &whole, 4);
      std::memcpy(to, &sum, 4);
    }
  }
}

}  // namespace

extern "C" {

int thread_index() { return m->current->thread; }
int block_index() { return m->first_block + m->current->rank; }
char* shared_memory() { return m->shared[m->current->rank]; }
bool is_shared(const void* at) { return uintptr_t(at) - uintptr_t(shared_memory()) < size_t(m->shared_bytes); }
void fail_on_index() { stop(BAD_INDEX); }
void fail_on_probability() { stop(BAD_PROBABILITY); }

void sync_block() {
  Barrier& barrier = m->blocks[m->current->rank];
  wait(barrier, barrier.arrive(m->threads));
}
uint32_t shuffle(uint32_t x, int from_lane) {
  Warp& warp = m->warps[(m->current - m->fibres.data()) / 32];
  uint32_t* words = warp.words[warp.barrier.generation % 2];
  words[thread_index() % 32] = x;
  wait(warp.barrier, warp.barrier.arrive(32));
  return words[from_lane];
}
// Each lane of a warp gives some words, and gets those of all.
const uint32_t (*exchange(const uint32_t* words, int count))[8] {
  Warp& warp = m->warps[(m->current - m->fibres.data()) / 32];
  const auto lines = warp.lines[warp.barrier.generation % 2];
  std::memcpy(lines[thread_index() % 32], words, 4 * count);
  wait(warp.barrier, warp.barrier.arrive(32));
  return lines;
}
void cluster_arrive() { m->current->cluster_generation = m->whole_cluster.arrive(m->fibres.size()); }
void cluster_wait() { ++m->current->cluster_waits, wait(m->whole_cluster, m->current->cluster_generation); }
void store_in_block(void* to, int rank, uint32_t word) {
  if (!m->current->cluster_waits) stop(EARLY_REMOTE_WRITE);
  std::memcpy(m->shared[rank] + ((char*)to - shared_memory()), &word, 4);
}

void check_access(const void* at, int bytes) {
  const uintptr_t begin = uintptr_t(at);
  if (begin % bytes) stop(MISALIGNED);
  const auto holds = [&](Range r) { return r.begin <= begin && begin + bytes <= r.end; };
  if (std::none_of(m->ranges, m->ranges + m->range_count, holds)) stop(OUT_OF_BOUNDS);
  if (m->counts[2]) {
    m->counts[0] += bytes;
    m->sectors.insert({(m->current - m->fibres.data()) / 32, m->current->accesses++, begin / 32});
  }
}
void copy_later(void* to, const void* from, int bytes) {
  if (uintptr_t(to) % bytes) stop(MISALIGNED);
  m->current->copies.push_back({to, from, bytes, m->current->copy_groups});
}
void end_copy_group() { ++m->current->copy_groups; }
void land_copies(int pending_groups) {
  std::vector<Copy>& copies = m->current->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < m->current->copy_groups - pending_groups; ++copy)
    std::memcpy(copy->to, copy->from, copy->bytes);
  copies.erase(copies.begin(), copy);
}
void wait_for_copies() { end_copy_group(), land_copies(0); }

void sync_named(int id, int threads) {
  Barrier& barrier = m->named[16 * m->current->rank + id];
  wait(barrier, barrier.arrive(threads));
}
bool any_in_named(int id, int threads, bool x) {
  bool& any = m->votes[id];
  any |= x, sync_named(id, threads);
  const bool result = any;
  sync_named(id, threads), any = false, sync_named(id, threads);
  return result;
}
// No other cluster is running, so a count that has not come never will.
void check_count(const int* counter, int least) {
  if (*counter < least) stop(DEADLOCK);
}
void init_barrier(void* at, int arrivals) { m->mbarriers[at] = {{}, arrivals, arrivals}; }
void arrive(void* at) {
  Mbarrier& barrier = m->mbarriers.at(at);
  --barrier.pending, end_phase_if_complete(barrier);
}
void arrive_in_block(void* at, int rank) {
  const auto block = m->fibres.begin() + rank * m->threads;
  if (std::all_of(block, block + m->threads, [](const Fibre& fibre) { return fibre.done; })) stop(OUT_OF_BOUNDS);
  arrive(in_block(at, rank));
}
void await_phase(void* at, uint32_t parity) {
  Mbarrier& barrier = m->mbarriers.at(at);
  while (barrier.phases.generation % 2 == parity) wait(barrier.phases, barrier.phases.generation);
  if (barrier.pending == barrier.arrivals && !barrier.bytes) for (const Box& box : std::exchange(barrier.boxes, {})) land(box);
}
void expect_bytes(void* at, uint32_t bytes) { m->mbarriers.at(at).bytes += bytes; }
void load_box(void* to, const void* map, void* at, int column, int line, int head, int batch) {
  const long bytes = ((const int64_t*)map)[9] * 128;
  if (((char*)to - shared_memory()) % 1024) stop(MISALIGNED);
  std::memset(to, 0xff, bytes);
  m->mbarriers.at(at).bytes -= bytes;
  m->mbarriers.at(at).boxes.push_back({(char*)to, (const int64_t*)map, {column, line, head, batch}});
  end_phase_if_complete(m->mbarriers.at(at));
}
void multicast_box(void* to, const void* map, void* at, int column, int line, int head, int batch) {
  for (int rank = 0; rank < 2; ++rank) load_box(in_block(to, rank), map, in_block(at, rank), column, line, head, batch);
}
void queue_tile_wgmma(float* sums, int n, int a_type, int b_type, bool turned_a, bool turned_b, uint64_t a, uint64_t b, bool adds) {
  m->current->wgmmas.push_back({sums, n, adds, true, {a, a_type, turned_a}, {b, b_type, turned_b}, {}, m->current->wgmma_groups});
}
// Without `registers`, the left operand is in shared memory.
void queue_wgmma(float* sums, int n, bool is_bf16, const uint32_t* registers, uint64_t a, uint64_t b, bool adds) {
  Wgmma op{sums, n, adds, !registers, {a, is_bf16, false}, {b, is_bf16, bool(registers)}};
  if (registers) {
    const auto lanes = exchange(registers, 4);
    for (int i = 0; i < 16; ++i) op.left[i / 8][i % 8] = lanes[thread_index() % 32 / 4 * 4 + i % 4][i / 8 + i % 8 / 4 * 2];
  }
  op.group = m->current->wgmma_groups;
  m->current->wgmmas.push_back(op);
}
void end_wgmma() { ++m->current->wgmma_groups; }
void run_wgmmas(int pending_groups) {
  std::vector<Wgmma>& queue = m->current->wgmmas;
  auto op = queue.begin();
  for (; op != queue.end() && op->group < m->current->wgmma_groups - pending_groups; ++op) run(*op);
  queue.erase(queue.begin(), op);
}

// `counts` gets the bytes accessed and the 32-byte sectors touched, if its third entry is set.
int launch(void (*kernel)(const void*), const void* parameters, int blocks, int threads, int cluster,
           int shared_bytes, const Range* ranges, int range_count, long* counts, bool in_order) {
  const auto map = [](size_t size) {
    return (char*)mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  };
  static thread_local char* const stacks = map(8 * 1024 * STACK);
  Machine machine{kernel, parameters, threads, cluster, shared_bytes, 0, ranges, range_count};
  machine.counts = counts;
  m = &machine;
  char* const shared = map(cluster * (SHARED + PAGE));
  for (int rank = 0; rank < cluster; ++rank) {
    char* const end = shared + rank * (SHARED + PAGE) + SHARED;
    mprotect(end, PAGE, PROT_NONE);
    machine.shared.push_back(end - shared_bytes);
  }
  std::mt19937 random(blocks * 1000003u + threads);
  std::vector<int> order(blocks / cluster);
  std::iota(order.begin(), order.end(), 0);
  if (!in_order) std::shuffle(order.begin(), order.end(), random);
  for (const int index : order) {
    for (char* memory : machine.shared) std::memset(memory, 0xff, shared_bytes);
    machine.first_block = index * cluster;
    if (!machine.status) run_cluster(random, stacks);
  }
  munmap(shared, cluster * (SHARED + PAGE));
  return machine.status;
}

}
