#include "server/capacity/upload_gate.h"

#include <atomic>
#include <thread>

#include "gtest/gtest.h"
#include "server/capacity/refusal.h"

namespace shardplan::server {
namespace {

using std::chrono::seconds;

struct FakeUpload : UploadGate::Upload {
  void BeginReading() override { reading = true; }
  void Shed(const absl::Status& why) override { shed = why; }

  std::atomic<bool> reading = false;
  absl::Status shed;
};

class UploadGateTest : public testing::Test {
 protected:
  // The rest of the heap, which the gate is not told apart from the buffers.
  static constexpr int64_t kOtherBytes = 5000;

  void SetUp() override { Review(seconds(0), 0); }

  void Review(seconds time, int64_t buffered_bytes,
              bool giant_is_possible = true) {
    gate_.Review(UploadGate::Clock::time_point(time),
                 kOtherBytes + buffered_bytes, giant_is_possible);
  }

  std::shared_ptr<FakeUpload> Enter(
      UploadGate::Lane lane = UploadGate::kPlans) {
    auto upload = std::make_shared<FakeUpload>();
    const absl::Status entered = gate_.Enter(lane, upload);
    if (!entered.ok()) upload->Shed(entered);
    return upload;
  }

  UploadGate gate_{{.turns_per_lane = 2,
                    .max_waiting_per_lane = 2,
                    .patience = seconds(10),
                    .longest_turn = seconds(60),
                    .max_buffered_bytes = 1000}};
};

TEST_F(UploadGateTest, UploadsTakeTurnsWithinTheirLane) {
  const auto a = Enter(), b = Enter(), c = Enter(), d = Enter();
  EXPECT_TRUE(a->reading && b->reading);
  EXPECT_FALSE(c->reading || d->reading);
  EXPECT_EQ(ReasonOf(Enter()->shed), kUploadsFull);
  EXPECT_TRUE(Enter(UploadGate::kOthers)->reading);
  gate_.Leave(c.get());
  EXPECT_FALSE(d->reading);
  gate_.Leave(a.get());
  EXPECT_TRUE(d->reading && !c->reading);
}

TEST_F(UploadGateTest, SlowUploadsArePassedUnlessMuchIsBuffered) {
  const auto a = Enter(), b = Enter(), c = Enter();
  Review(seconds(9), 0);
  Review(seconds(10), 500);
  EXPECT_FALSE(c->reading);
  Review(seconds(10), 0);
  EXPECT_TRUE(c->reading && a->shed.ok() && b->shed.ok());
}

TEST_F(UploadGateTest, AnUploadThatIsStuckWithMuchBufferedMakesWay) {
  const auto a = Enter(), b = Enter(), c = Enter();
  Review(seconds(59), 500);
  EXPECT_FALSE(c->reading);
  Review(seconds(60), 500);
  EXPECT_EQ(ReasonOf(a->shed), kUploadsFull);
  EXPECT_TRUE(c->reading);
  Review(seconds(61), 500);
  EXPECT_EQ(b->shed, absl::OkStatus()) << "nobody waits any more";
}

TEST_F(UploadGateTest, ShedsTheYoungerFirstAndThenALoneGiant) {
  const auto giant = Enter(), younger = Enter();
  Review(seconds(1), 1000);
  EXPECT_EQ(younger->shed, absl::OkStatus());
  Review(seconds(1), 1001);
  EXPECT_EQ(ReasonOf(younger->shed), kUploadsFull);
  Review(seconds(2), 1001);
  Review(seconds(11), 1001, /*giant_is_possible=*/false);
  EXPECT_EQ(giant->shed, absl::OkStatus());
  Review(seconds(11), 1001);
  EXPECT_EQ(giant->shed.code(), absl::StatusCode::kResourceExhausted);
}

TEST_F(UploadGateTest, ALoneUploadIsNotBlamedForWhatCameBeforeIt) {
  const auto earlier = Enter();
  Review(seconds(1), 900);
  const auto late = Enter();
  gate_.Leave(earlier.get());
  Review(seconds(11), 1100);
  EXPECT_EQ(late->shed, absl::OkStatus());
}

TEST_F(UploadGateTest, EveryUploadGetsItsTurnAmongThreads) {
  std::atomic<int> reading = 0;
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int round = 0; round < 100; ++round) {
        const auto upload = Enter();
        ASSERT_EQ(upload->shed, absl::OkStatus());
        while (!upload->reading) std::this_thread::yield();
        EXPECT_LE(++reading, 2);
        Review(seconds(1), round);
        --reading;
        gate_.Leave(upload.get());
      }
    });
  }
}

}  // namespace
}  // namespace shardplan::server
