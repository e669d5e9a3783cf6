// Budgets, the meter, the pools and the limit on cores.
#include <sched.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <latch>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "gmock/gmock.h"
#include "server/capacity/budget.h"
#include "server/capacity/cpu_limit.h"
#include "server/capacity/memory_meter.h"
#include "server/capacity/refusal.h"
#include "server/capacity/worker_pool.h"
#include "server/constants/limits.h"

namespace shardplan::server {
namespace {

TEST(BudgetTest, AShareCountsAgainstBothLimits) {
  Budget all("all", 100);
  Budget share("some", 60, &all);
  {
    Reservation inside(share), outside(all);
    EXPECT_FALSE(inside.TryResize(61));
    EXPECT_TRUE(outside.TryResize(50));
    EXPECT_FALSE(inside.TryResize(51));
    EXPECT_EQ(share.used_bytes(), 0);
    EXPECT_TRUE(inside.TryResize(50));
    outside.Resize(90);
    EXPECT_TRUE(inside.TryResize(40)) << "shrinking an overdrawn budget";
    outside = std::move(inside);
    EXPECT_EQ(all.used_bytes(), 40);
  }
  EXPECT_EQ(all.used_bytes(), 0);
  EXPECT_EQ(share.used_bytes(), 0);
}

TEST(BudgetTest, ThreadsNeverHoldMoreThanTheLimit) {
  Budget all("all", 3);
  Budget share("some", 3, &all);
  std::atomic<int> holders = 0;
  std::vector<std::jthread> threads(8);
  for (size_t i = 0; i < threads.size(); ++i) {
    threads[i] = std::jthread([&, i] {
      for (int round = 0; round < 500; ++round) {
        Reservation reservation(i % 2 == 0 ? all : share);
        if (!reservation.TryResize(1)) continue;
        EXPECT_LE(++holders, 3);
        std::this_thread::yield();
        --holders;
      }
    });
  }
  threads.clear();
  EXPECT_EQ(all.used_bytes(), 0);
}

TEST(MemoryMeterTest, ChargesWhatIsAllocatedOrExpected) {
  Budget budget("calls", 100 * kMiB);
  Reservation kept(budget);
  {
    MemoryMeter meter(budget, 90 * kMiB);
    EXPECT_EQ(MemoryMeter::Current(), &meter);
    meter.Count(30 * kMiB);
    meter.Count(-10 * kMiB);
    EXPECT_EQ(budget.used_bytes(), 20 * kMiB);
    EXPECT_EQ(meter.Expect(50 * kMiB), absl::OkStatus());
    meter.Count(5 * kMiB);
    EXPECT_EQ(budget.used_bytes(), 70 * kMiB);
    meter.HandOver(kept);
  }
  EXPECT_EQ(MemoryMeter::Current(), nullptr);
  EXPECT_EQ(budget.used_bytes(), 25 * kMiB);
}

TEST(MemoryMeterTest, TellsAFullServerFromWorkThatCanNeverFit) {
  Budget budget("calls", 100 * kMiB);
  Reservation others(budget);
  others.Resize(50 * kMiB);
  EXPECT_EQ(ReasonOf(MemoryMeter(budget, 90 * kMiB).Expect(60 * kMiB)),
            kMemoryFull);
  EXPECT_EQ(MemoryMeter(budget, 90 * kMiB).Expect(91 * kMiB).code(),
            absl::StatusCode::kResourceExhausted);
}

TEST(MemoryMeterTest, OfTwoThatOutgrowTheBudgetTogetherOneGoesOn) {
  Budget budget("calls", 100 * kMiB);
  std::latch half_way(2);
  std::atomic<int> survivors = 0;
  const auto grow = [&] {
    MemoryMeter meter(budget, 90 * kMiB);
    meter.Count(45 * kMiB);
    half_way.arrive_and_wait();
    meter.Count(45 * kMiB);
    survivors += meter.status().ok();
  };
  { const std::jthread first(grow), second(grow); }
  EXPECT_EQ(survivors, 1);
}

TEST(WorkerPoolTest, BoundsItsQueueAndFlushesAnOwnersTasks) {
  const int owners[4] = {};
  std::latch started(1), released(1);
  std::string order;
  const auto note = [&order](char c) { return [&order, c] { order += c; }; };
  {
    WorkerPool pool({.name = "plans", .threads = 1, .max_queued = 2});
    pool.Post(&owners[0], [&] {
      started.count_down();
      released.wait();
    });
    started.wait();
    EXPECT_EQ(pool.TryPost(&owners[1], note('a')), absl::OkStatus());
    EXPECT_EQ(pool.TryPost(&owners[2], note('b')), absl::OkStatus());
    EXPECT_EQ(pool.TryPost(&owners[2], note('c')), absl::OkStatus());
    EXPECT_EQ(ReasonOf(pool.TryPost(&owners[3], note('x'))), kQueueFull);
    EXPECT_EQ(pool.queued(), 2);
    EXPECT_EQ(pool.busy(), 1);

    pool.Flush(&owners[2]);
    EXPECT_EQ(order, "bc");
    EXPECT_EQ(pool.TryPost(&owners[3], note('d')), absl::OkStatus());
    released.count_down();
  }
  EXPECT_EQ(order, "bcad");
}

TEST(WorkerPoolTest, RunsEachTaskOnceWhileThreadsPostAndFlush) {
  std::atomic<int> unrun = 0;
  {
    WorkerPool pool({.name = "turns", .threads = 3, .max_queued = 2});
    std::vector<std::jthread> threads(8);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&, owner = &thread] {
        for (int round = 0; round < 500; ++round) {
          unrun += pool.TryPost(owner, [&unrun] { --unrun; }).ok();
          if (round % 3 == 0) pool.Flush(owner);
        }
      });
    }
  }
  EXPECT_EQ(unrun, 0);
}

TEST(UsableCoresTest, FollowsTheControlGroup) {
  namespace fs = std::filesystem;
  const fs::path root = fs::path(testing::TempDir()) /
                        ("shardplan_cores_" + std::to_string(getpid()));
  const int all = UsableCores(root);
  const struct {
    std::string why, groups;
    std::map<std::string, std::string> files;
    int want;
  } kCases[] = {
      {"v2", "0::/\n", {{"cpu.max", "100000 100000\n"}}, 1},
      {"v2 without a quota", "0::/\n", {{"cpu.max", "max 100000\n"}}, all},
      {"rounded up", "0::/\n", {{"cpu.max", "110000 100000\n"}}, 2},
      {"more than there are", "0::/\n", {{"cpu.max", "9000000 1000\n"}}, all},
      {"an ancestor's quota",
       "0::/pod/app\n",
       {{"pod/cpu.max", "50000 100000\n"}, {"pod/app/cpu.max", "max 100000\n"}},
       1},
      {"v1, told the path on the host",
       "5:memory:/docker/a\n4:cpu,cpuacct:/docker/a\n",
       {{"cpu/cpu.cfs_quota_us", "50000\n"},
        {"cpu/cpu.cfs_period_us", "100000\n"}},
       1},
      {"v1 without a quota",
       "4:cpu:/\n",
       {{"cpu/cpu.cfs_quota_us", "-1\n"},
        {"cpu/cpu.cfs_period_us", "100000\n"}},
       all},
  };
  const auto write = [](const fs::path& path, const std::string& text) {
    fs::create_directories(path.parent_path());
    std::ofstream(path) << text;
  };
  for (const auto& c : kCases) {
    write(root / "proc/self/cgroup", c.groups);
    for (const auto& [name, text] : c.files) {
      write(root / "sys/fs/cgroup" / name, text);
    }
    EXPECT_EQ(UsableCores(root), std::min(c.want, all)) << c.why;
    fs::remove_all(root);
  }
}

TEST(UsableCoresTest, FollowsAffinity) {
  std::jthread([] {
    cpu_set_t one_core;
    CPU_ZERO(&one_core);
    CPU_SET(sched_getcpu(), &one_core);
    ASSERT_EQ(sched_setaffinity(0, sizeof(one_core), &one_core), 0);
    EXPECT_EQ(UsableCores(), 1);
  });
}

}  // namespace
}  // namespace shardplan::server
