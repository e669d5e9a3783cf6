#include "server/capacity/upload_queue.h"

#include <atomic>
#include <thread>
#include <vector>

#include "gtest/gtest.h"
#include "server/capacity/refusal.h"

namespace shardplan::server {
namespace {

using Clock = UploadQueue::Clock;

constexpr std::chrono::hours kPatience(1);

class UploadQueueTest : public testing::Test {
 protected:
  using Reading = std::atomic<bool>;

  absl::Status TryEnter(Reading& upload) {
    return queue_.Enter(&upload, [&upload] { upload = true; });
  }

  void EnterFour() {
    for (Reading* upload : {&a_, &b_, &c_, &d_}) {
      ASSERT_EQ(TryEnter(*upload), absl::OkStatus());
    }
  }

  UploadQueue queue_{{.slots = 2, .max_waiting = 2, .patience = kPatience}};
  Reading a_, b_, c_, d_;
};

TEST_F(UploadQueueTest, ReadsAFewAtATimeAndRefusesTheExcess) {
  EnterFour();
  EXPECT_TRUE(a_ && b_);
  EXPECT_FALSE(c_ || d_);
  Reading excess;
  EXPECT_EQ(ReasonOf(TryEnter(excess)), kUploadsFull);
  EXPECT_FALSE(queue_.Leave(&b_));
  EXPECT_TRUE(c_ && !d_);
}

TEST_F(UploadQueueTest, AnUploadThatLeavesWhileWaitingNeverBegins) {
  EnterFour();
  EXPECT_TRUE(queue_.Leave(&c_));
  EXPECT_FALSE(queue_.Leave(&c_));
  EXPECT_FALSE(d_);
  queue_.Leave(&a_);
  EXPECT_TRUE(d_ && !c_);
}

TEST_F(UploadQueueTest, StalledUploadsLoseTheirSlotsOneAtATime) {
  EnterFour();
  queue_.PassStalled(Clock::now() + kPatience / 2);
  EXPECT_FALSE(c_);
  queue_.PassStalled(Clock::now() + kPatience);
  EXPECT_TRUE(c_ && !d_);
  queue_.Leave(&a_);
  EXPECT_FALSE(d_) << "the oldest had no slot to free";
  queue_.Leave(&b_);
  EXPECT_TRUE(d_);
}

TEST_F(UploadQueueTest, SlowUploadsKeepTheirSlotsWhileNobodyWaits) {
  ASSERT_TRUE(TryEnter(a_).ok() && TryEnter(b_).ok());
  queue_.PassStalled(Clock::now() + kPatience);
  ASSERT_EQ(TryEnter(c_), absl::OkStatus());
  EXPECT_FALSE(c_);
}

TEST_F(UploadQueueTest, EveryUploadGetsASlotAmongThreads) {
  std::atomic<int> reading = 0;
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int round = 0; round < 100; ++round) {
        Reading upload;
        ASSERT_EQ(TryEnter(upload), absl::OkStatus());
        while (!upload) std::this_thread::yield();
        EXPECT_LE(++reading, 2);
        queue_.PassStalled(Clock::now());
        --reading;
        queue_.Leave(&upload);
      }
    });
  }
}

}  // namespace
}  // namespace shardplan::server
