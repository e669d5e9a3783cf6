// Compares each term's Minimize with trying every label on every port.
#include <algorithm>
#include <functional>
#include <map>
#include <random>
#include <set>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "core/search/tensor_term.h"
#include "core/solver/table_term.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/core/support/model.h"

namespace shardplan {
namespace {

using solver::kForbidden;
using Rows = std::vector<std::vector<double>>;
using Labels = std::vector<int>;  // By port.

// Its numbers are small multiples of a half, so that sums are exact.
class Random {
 public:
  explicit Random(int seed) : engine_(seed) {}
  int Below(int end) { return static_cast<int>(engine_() % end); }
  int From(int first, int last) { return first + Below(last - first + 1); }
  std::vector<double> Row(int size, int most, int forbidden_one_in = 0) {
    std::vector<double> row(size);
    for (double& entry : row) {
      entry = forbidden_one_in > 0 && Below(forbidden_one_in) == 0
                  ? kForbidden
                  : Below(most + 1);
    }
    return row;
  }

 private:
  std::mt19937 engine_;
};

// Counts like an odometer. Returns false once all are 0 again.
bool Next(std::vector<int>& digits, const std::function<int(size_t)>& base) {
  for (size_t i = 0; i < digits.size(); ++i) {
    if (++digits[i] < base(i)) return true;
    digits[i] = 0;
  }
  return false;
}

std::vector<double> Minimized(const solver::Term& term, int target,
                              const Rows& messages) {
  std::vector<const double*> rows;
  for (const auto& row : messages) rows.push_back(row.data());
  std::vector<double> least(messages[target].size()), scratch;
  term.Minimize(target, rows, least.data(), scratch);
  return least;
}

// Returns how many of the compared costs were not forbidden.
int ExpectBruteForce(const solver::Term& term, Random& random,
                     const std::function<double(const Labels&)>& cost) {
  Rows messages, want;
  for (const solver::Port& port : term.ports()) {
    messages.push_back(
        random.Row(port.label_count, 40, /*forbidden_one_in=*/7));
    want.emplace_back(port.label_count, kForbidden);
  }
  Labels labels(messages.size());
  do {
    const double own = cost(labels);
    for (size_t target = 0; target < labels.size(); ++target) {
      double sum = own;
      for (size_t port = 0; port < labels.size(); ++port) {
        if (port != target) sum += messages[port][labels[port]];
      }
      double& least = want[target][labels[target]];
      least = std::min(least, sum);
    }
  } while (Next(labels,
                [&](size_t port) { return term.ports()[port].label_count; }));

  int finite = 0;
  for (int target = 0; target < std::ssize(messages); ++target) {
    const std::vector<double> got = Minimized(term, target, messages);
    for (size_t label = 0; label < got.size(); ++label) {
      if (messages[target][label] == kForbidden) continue;
      EXPECT_EQ(got[label], want[target][label])
          << "port " << target << ", label " << label;
      finite += static_cast<int>(got[label] != kForbidden);
    }
  }
  return finite;
}

TEST(TableTermTest, MinimizeEqualsBruteForce) {
  int finite = 0;
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Random random(seed);
    const int rows = random.From(1, 20), columns = random.From(1, 20);
    const solver::Matrix costs(rows, columns,
                               random.Row(rows * columns, 50, 5));
    const double scale = random.From(1, 3) / 2.0;
    finite += ExpectBruteForce(
        solver::TableTerm({0, {}, rows}, {1, {}, columns}, costs, scale),
        random,
        [&](const Labels& at) { return scale * costs.at(at[0], at[1]); });
  }
  EXPECT_GT(finite, 1000);
}

constexpr int kOthersInFlight = 2;

// Only its moments matter: 5 in the forward pass, and 6 in the backward pass.
const Timeline& SomeTimeline() {
  static const Timeline timeline = [] {
    Program program = Model()
                          .Parameter("a", {2})
                          .Node("b = tanh(a)")
                          .Node("c = tanh(b)")
                          .Node("d = tanh(c)")
                          .TrainOn("d")
                          .Check();
    program.schedule = {.microbatches = 4, .stages = 1 + kOthersInFlight};
    return Timeline(program);
  }();
  return timeline;
}

// What a TensorUse costs at given labels, by trying every way to serve it.
class TensorOracle {
 public:
  TensorOracle(const TensorUse& use, const solver::Multipliers& multipliers)
      : use_(use),
        multipliers_(multipliers),
        count_(static_cast<int>(use.bytes.size())) {}

  double operator()(const Labels& labels) const {
    const CopyReuse reuse =
        use_.reuses[use_.reuses.size() > 1 ? labels.back() : 0];
    // 0 is in place, and any other number a group.
    std::vector<int> ways(use_.readers.size());
    double least = kForbidden;
    do {
      least = std::min(least, CostOf(labels, reuse, ways));
    } while (
        Next(ways, [](size_t reader) { return static_cast<int>(reader) + 2; }));
    return least;
  }

 private:
  double Held(int first, int last) const {
    return multipliers_.Over({first, last + 1});
  }

  // What the other microbatches add for a buffer that is saved for the backward
  // pass. In the forward pass there are as many of them.
  double Others(int first, int last) const {
    const int backward = SomeTimeline().backward_begin();
    return first < backward && backward <= last
               ? kOthersInFlight * multipliers_.total()
               : 0;
  }

  double CostOf(const Labels& labels, CopyReuse reuse,
                const std::vector<int>& ways) const {
    const int source = labels[0] % count_;
    int source_until = 0;
    double cost = 0;
    for (const int way : std::set<int>(ways.begin(), ways.end())) {
      std::vector<TensorUse::Use> uses;
      int label = way == 0 ? source : kNone;
      for (int i = 0; i < std::ssize(ways); ++i) {
        if (ways[i] != way) continue;
        if (label == kNone) label = labels[1 + i] % count_;
        if (labels[1 + i] % count_ != label) return kForbidden;
        const TensorUse::Reader& reader = use_.readers[i];
        absl::c_copy(labels[1 + i] >= count_ ? reader.late : reader.plain,
                     std::back_inserter(uses));
      }
      if (way != 0) {
        cost += CostOfCopies(uses, reuse, source, label, source_until);
        continue;
      }
      for (const TensorUse::Use& use : uses)
        source_until = std::max(source_until, use.until);
    }
    const bool late = labels[0] >= count_;
    if (!late && use_.late_from != kNone && source_until >= use_.late_from)
      return kForbidden;
    if (use_.owns_source) {
      cost += use_.bytes[source] *
              (late ? Held(use_.late_paid_until + 1, source_until)
                    : Held(use_.paid_until + 1, source_until) +
                          Others(use_.paid_until, source_until));
    }
    return use_.share * cost;
  }

  double CostOfCopies(const std::vector<TensorUse::Use>& uses, CopyReuse reuse,
                      int source, int label, int& source_until) const {
    // By span: the read that makes it, with the longest hold of any.
    std::map<int, TensorUse::Use> copies;
    for (const TensorUse::Use& use : uses) {
      TensorUse::Use& copy =
          copies.try_emplace(SomeTimeline().SpanOf(reuse, use.moment), use)
              .first->second;
      const int until = std::max(copy.until, use.until);
      if (use.moment < copy.moment) copy = use;
      copy.until = until;
    }
    const bool sees_all =
        use_.first_reads.empty() || reuse == CopyReuse::kNever;
    const bool once = reuse == CopyReuse::kAcrossMicrobatches;
    const double seconds = use_.seconds->at(source, label);
    double cost = 0;
    for (const auto& [span, copy] : copies) {
      const auto [first, arrived] =
          sees_all ? copy.flight : Moments{copy.moment, copy.moment};
      const int last = std::max(arrived, copy.until);
      double weight = (once ? copy.once_weight : copy.weight)->At(multipliers_);
      if (!sees_all) {
        const auto [usual, held] = use_.weights[0];
        weight = std::min(weight, (once ? held : usual)->At(multipliers_));
      }
      cost +=
          weight * seconds +
          use_.bytes[label] * (once ? multipliers_.total()
                                    : Held(first, last) + Others(first, last));
      if (sees_all && seconds > use_.local_seconds) {
        cost += std::max(use_.bytes[source], use_.bytes[label]) *
                Held(first, arrived);
      }
      source_until =
          std::max(source_until, sees_all ? std::max(arrived, copy.moment)
                                          : use_.first_reads[span]);
    }
    return cost;
  }

  const TensorUse& use_;
  const solver::Multipliers& multipliers_;
  int count_;
};

TEST(TensorTermTest, MinimizeEqualsBruteForce) {
  const Timeline& timeline = SomeTimeline();
  const int backward = timeline.backward_begin(), last = timeline.moments() - 1;
  int finite = 0;
  for (int seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Random random(seed);
    // Few have the most readers, which take long to try.
    const int readers =
        seed % 16 == 0 ? TensorTerm::kMaxReaders : random.From(1, 3);
    const int count = readers > 2 ? 2 : random.From(1, 3);
    std::vector<double> entries = random.Row(count * count, 12);
    for (size_t i = 0; i < entries.size(); i += count + 1) entries[i] = 0;
    const solver::Matrix seconds(count, count, entries);
    std::vector<double> bytes = random.Row(count, 3);
    for (double& entry : bytes) ++entry;

    TensorUse use = {.seconds = &seconds,
                     .bytes = bytes,
                     .local_seconds = 3,
                     .paid_until = random.Below(backward),
                     .late_paid_until = random.From(backward, last),
                     .owns_source = random.Below(3) > 0};
    const bool has_bit = random.Below(3) > 0;
    if (has_bit && random.Below(2) == 0)
      use.late_from = random.From(backward, last);
    solver::Term::Ports ports = {{0, {}, LateIndex(count, has_bit).size()}};
    // Reads at one moment agree in all but how long they hold.
    std::vector<solver::Weight> weights(last + 1);
    for (solver::Weight& weight : weights)
      weight = {2.0 + random.Below(2), {{0, 1.0 - random.Below(3)}}};
    const solver::Weight once = {0.5};
    const int early = random.Below(2), tardy = early == 0 ? random.Below(3) : 0;
    const auto read_at = [&](int moment) {
      return TensorUse::Use{
          moment,
          random.Below(2) == 0 ? moment : random.From(moment, last),
          {std::min(moment - early + (tardy > 0), last),
           std::min(moment - early + tardy, last)},
          &weights[moment],
          &once};
    };
    for (int i = 1; i <= readers; ++i) {
      TensorUse::Reader reader = {{read_at(random.From(1, last - 1))}};
      if (random.Below(2) == 0) {
        reader.plain.push_back(
            read_at(random.From(reader.plain[0].moment + 1, last)));
      }
      if (random.Below(2) == 0) {
        reader.late = reader.plain;
        if (random.Below(2) == 0) {
          reader.late.push_back(read_at(random.From(backward, last)));
        } else {
          reader.late[0].until = random.From(reader.late[0].until, last);
        }
      }
      ports.push_back({i, {}, LateIndex(count, !reader.late.empty()).size()});
      use.readers.push_back(reader);
    }
    for (const CopyReuse reuse : {CopyReuse::kAcrossMicrobatches,
                                  CopyReuse::kWithinPass, CopyReuse::kNever}) {
      if (random.Below(2) == 0) use.reuses.push_back(reuse);
    }
    if (use.reuses.size() > 1)
      ports.push_back({1 + readers, {}, static_cast<int>(use.reuses.size())});
    if (random.Below(4) == 0) {
      use.share = 0.5;
      use.weights = {{&weights[0], &once}};
      use.first_reads = {random.Below(2), backward};
    }

    const solver::Multipliers multipliers(random.Row(last + 1, random.Below(3)),
                                          {0.5});
    TensorTerm term(ports, use, timeline);
    term.SetMultipliers(multipliers);
    finite += ExpectBruteForce(term, random, TensorOracle(use, multipliers));
  }
  EXPECT_GT(finite, 1000);
}

TEST(TensorTermTest, AgreesWithTheExampleInItsHeader) {
  const solver::Matrix seconds(2, 2, {0, 3, 0, 0});
  const std::vector<double> bytes = {1, 2};
  const solver::Weight one;
  const TensorUse::Reader a = {{{1, 1, {1, 1}, &one}}},
                          b = {{{2, 2, {2, 2}, &one}}};
  TensorTerm term({{0, {}, 2}, {1, {}, 2}, {2, {}, 2}},
                  {&seconds, bytes, {a, b}}, SomeTimeline());
  term.SetMultipliers({});
  EXPECT_THAT(Minimized(term, 0, {{0, 0}, {5, 0}, {2, 0}}),
              ::testing::ElementsAre(3, 0));
}

}  // namespace
}  // namespace shardplan
