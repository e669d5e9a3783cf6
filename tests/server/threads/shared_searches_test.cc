#include "server/capacity/shared_searches.h"

#include <atomic>
#include <future>
#include <optional>
#include <thread>
#include <vector>

#include "gmock/gmock.h"

namespace shardplan::server {
namespace {

using Clock = std::chrono::system_clock;
using Outcome = SharedSearches::Outcome;
using Answer = std::optional<Outcome>;

class SharedSearchesTest : public testing::Test {
 protected:
  static constexpr int64_t kReplyBytes = 10'000;

  std::shared_ptr<Reply> ReplyOf(const std::string& text,
                                 int64_t bytes = kReplyBytes) {
    auto reply = std::make_shared<Reply>(Reply{{text}, Reservation(work_)});
    reply->memory.Resize(bytes);
    return reply;
  }

  SharedSearches::Joined Join(
      const std::string& key, Answer& answer,
      Clock::time_point deadline = Clock::time_point::max()) {
    return searches_.Join(
        key, &answer,
        {deadline, [&answer](const Outcome& outcome) { answer = outcome; }});
  }

  // Returns whether the reply was in the cache, and puts it there if not.
  bool Hits(const std::string& key, int64_t bytes = kReplyBytes) {
    Answer answer;
    const SharedSearches::Joined joined = Join(key, answer);
    if (joined.is_first) searches_.Finish(*joined.search, ReplyOf(key, bytes));
    return joined.cached != nullptr;
  }

  Budget work_{"calls", 1'000'000};
  Budget cache_{"cached plans", kReplyBytes * 5 / 2};
  SharedSearches searches_{cache_};
};

TEST_F(SharedSearchesTest, ASearchOutlivesItsFirstCallerAndAShortDeadline) {
  Answer first, hasty, patient;
  const auto search = Join("a", first).search;
  EXPECT_FALSE(Join("a", hasty, Clock::now()).is_first);
  EXPECT_EQ(Join("a", patient).search, search);
  EXPECT_TRUE(searches_.Leave(*search, &first));
  EXPECT_EQ(searches_.CheckWanted(*search), absl::OkStatus());

  searches_.Finish(*search, ReplyOf("plan"));
  EXPECT_FALSE(first.has_value());
  EXPECT_THAT(patient.value().value()->chunks, testing::ElementsAre("plan"));
  EXPECT_FALSE(searches_.Leave(*search, &patient));
}

TEST_F(SharedSearchesTest, ANewCallerDoesNotInheritAnAbandonedSearch) {
  Answer expired, newcomer, third;
  const auto abandoned = Join("a", expired, Clock::now()).search;
  const absl::Status why = searches_.CheckWanted(*abandoned);
  ASSERT_FALSE(why.ok());
  EXPECT_TRUE(Join("a", newcomer).is_first);

  searches_.Finish(*abandoned, why);
  EXPECT_EQ(expired.value().status(), why);
  EXPECT_FALSE(newcomer.has_value());
  EXPECT_FALSE(Join("a", third).is_first);
}

TEST_F(SharedSearchesTest, AnErrorIsSharedButNotCached) {
  Answer first, second;
  const auto search = Join("a", first).search;
  Join("a", second);
  searches_.Finish(*search, absl::NotFoundError("op"));
  EXPECT_EQ(second.value().status(), absl::NotFoundError("op"));
  EXPECT_FALSE(Hits("a"));
}

TEST_F(SharedSearchesTest, TheCacheKeepsWhatWasUsedLast) {
  EXPECT_FALSE(Hits("a") || Hits("b"));
  EXPECT_TRUE(Hits("a"));
  EXPECT_FALSE(Hits("c"));
  EXPECT_FALSE(Hits("long", 3 * kReplyBytes) || Hits("long", 3 * kReplyBytes));
  EXPECT_TRUE(Hits("a") && Hits("c"));
  EXPECT_FALSE(Hits("b"));
  EXPECT_EQ(work_.used_bytes(), 0);
}

TEST_F(SharedSearchesTest, AnEvictedReplyIsChargedForUntilItIsSent) {
  Answer unused;
  Hits("a", 2 * kReplyBytes);
  auto being_sent = Join("a", unused).cached;
  EXPECT_FALSE(Hits("b") || Hits("b"));
  EXPECT_GE(cache_.used_bytes(), 2 * kReplyBytes);
  being_sent.reset();
  EXPECT_EQ(cache_.used_bytes(), 0);
}

TEST_F(SharedSearchesTest, WhoeverStaysGetsItsOwnReplyWhileOthersLeave) {
  const auto ask = [this](const std::string& key, bool leaves) {
    const auto answer = std::make_shared<std::promise<Outcome>>();
    const SharedSearches::Joined joined = searches_.Join(
        key, answer.get(),
        {Clock::time_point::max(),
         [answer](const Outcome& outcome) { answer->set_value(outcome); }});
    if (joined.cached != nullptr) answer->set_value(joined.cached);
    const bool left = leaves && joined.search != nullptr &&
                      searches_.Leave(*joined.search, answer.get());
    if (joined.is_first) {
      std::this_thread::yield();
      const absl::Status wanted = searches_.CheckWanted(*joined.search);
      wanted.ok() ? searches_.Finish(*joined.search, ReplyOf(key))
                  : searches_.Finish(*joined.search, wanted);
    }
    if (left) return;
    const Outcome outcome = answer->get_future().get();
    ASSERT_EQ(outcome.status(), absl::OkStatus());
    EXPECT_EQ((*outcome)->chunks[0], key);
  };
  std::vector<std::jthread> threads(8);
  for (size_t i = 0; i < threads.size(); ++i) {
    threads[i] = std::jthread([&ask, i] {
      for (int round = 0; round < 300; ++round) {
        ask(std::to_string(round % 5), /*leaves=*/i % 2 == 0);
      }
    });
  }
  threads.clear();
  EXPECT_EQ(work_.used_bytes(), 0);
}

}  // namespace
}  // namespace shardplan::server
