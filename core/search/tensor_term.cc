#include "core/search/tensor_term.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "absl/algorithm/container.h"

namespace shardplan {
namespace {

using solver::kForbidden;

bool Has(int group, int reader) { return (group >> reader & 1) != 0; }

}  // namespace

TensorTerm::TensorTerm(Ports ports, TensorUse use, const Timeline& timeline)
    : Term(std::move(ports)), use_(std::move(use)), timeline_(timeline) {}

TensorTerm::Sharing TensorTerm::Share(
    CopyReuse reuse, int group, const solver::Multipliers& multipliers) const {
  struct Use {
    int moment;
    int until;
    int lasting_until;
  };
  absl::InlinedVector<Use, 8> uses;
  for (int i = 0; i < std::ssize(use_.readers); ++i) {
    if (!Has(group, i)) continue;
    const TensorUse::Reader& reader = use_.readers[i];
    for (const int moment : reader.moments) {
      uses.push_back({moment, moment, kNone});
    }
    uses.back() = {uses.back().moment, reader.held_until, reader.lasting_until};
  }
  absl::c_sort(uses,
               [](const Use& a, const Use& b) { return a.moment < b.moment; });

  Sharing sharing;
  double least_extension = kForbidden;
  for (size_t first = 0, end = 0; first < uses.size(); first = end) {
    const int made = uses[first].moment;
    const int span = timeline_.SpanOf(reuse, made);
    int until = made;
    for (;
         end < uses.size() && timeline_.SpanOf(reuse, uses[end].moment) == span;
         ++end) {
      until = std::max(until, uses[end].until);
    }
    for (size_t i = first; i < end; ++i) {
      if (uses[i].lasting_until == kNone) continue;
      least_extension =
          std::min(least_extension,
                   multipliers.Over({until + 1, uses[i].lasting_until + 1}));
    }
    ++sharing.copies;
    sharing.rent += use_.weight * multipliers.Over({made, until + 1});
    // A reader that this term does not see may have made the copy earlier.
    const bool unsure = !use_.first_reads.empty() && reuse != CopyReuse::kNever;
    sharing.source_until = unsure ? use_.first_reads[span] : made;
  }
  sharing.lasting_rent = sharing.rent + use_.weight * least_extension;
  return sharing;
}

void TensorTerm::SetMultipliers(const solver::Multipliers& multipliers) {
  sharings_.clear();
  absl::InlinedVector<int, 16> moments = {use_.source_paid_until};
  for (const CopyReuse reuse : use_.reuses) {
    for (int group = 0; group < 1 << use_.readers.size(); ++group) {
      sharings_.push_back(Share(reuse, group, multipliers));
      moments.push_back(sharings_.back().source_until);
    }
  }
  for (const TensorUse::Reader& reader : use_.readers) {
    moments.insert(moments.end(), {reader.held_until, reader.lasting_until});
  }
  absl::c_sort(moments);

  horizons_.clear();
  for (const int until : moments) {
    if (until < use_.source_paid_until) continue;
    const double rent =
        multipliers.Over({use_.source_paid_until + 1, until + 1});
    const Horizon horizon = {
        until, use_.owns_source ? use_.weight * rent : 0,
        use_.lasting_from != kNone && until >= use_.lasting_from};
    // Living longer for nothing is always the better choice.
    if (!horizons_.empty() && horizons_.back().rent == horizon.rent &&
        horizons_.back().lasting == horizon.lasting) {
      horizons_.pop_back();
    }
    horizons_.push_back(horizon);
  }
}

// One call of Minimize. Its rows hold a cost per placement.
class TensorTerm::Minimizer {
 public:
  Minimizer(const TensorTerm& term, int target, Messages messages,
            double* least, std::vector<double>& scratch)
      : term_(term),
        use_(term.use_),
        messages_(messages),
        least_(least),
        lasting_least_(term.LabelsOf(target).Lasting(least)),
        target_(target),
        size_(use_.bytes.size()),
        readers_(static_cast<int>(use_.readers.size())),
        groups_(1 << readers_),
        target_bit_(target >= 1 && target <= readers_ ? 1 << (target - 1) : 0),
        others_(groups_ - 1 - target_bit_) {
    const size_t rows = 3 * groups_ + readers_ + 4;
    if (scratch.size() < rows * size_) scratch.resize(rows * size_);
    next_row_ = scratch.data();
    for (int group = 0; group < groups_; ++group) {
      copied_[group] = NewRow();
      served_[group] = NewRow();
      rest_[group] = NewRow();
    }
    base_ = NewRow();
    sum_ = NewRow();
    product_ = NewRow();
    for (int port = 0; port <= readers_; ++port) {
      either_[port] = messages[port];
      const LastingIndex labels = term.LabelsOf(port);
      if (!labels.may_last()) continue;
      const double* const plain = messages[port];
      const double* const lasting = labels.Lasting(plain);
      double* const row = NewRow();
      Set(row, [=](size_t i) { return std::min(plain[i], lasting[i]); });
      either_[port] = row;
    }
  }

  int64_t Run() {
    std::fill_n(least_, term_.ports()[target_].label_count, kForbidden);
    Set(served_[0], [](size_t) { return 0.0; });
    for (int reuse = 0; reuse < std::ssize(use_.reuses); ++reuse) {
      const bool chosen = use_.reuses.size() > 1;
      const double message = chosen ? messages_[readers_ + 1][reuse] : 0;
      if (message == kForbidden) continue;
      sharings_ = &term_.sharings_[static_cast<size_t>(reuse) * groups_];
      for (int group = 1; group < groups_; ++group) {
        if ((group & target_bit_) == 0) {
          PriceCopy(group);
        } else {
          Set(rest_[group], [](size_t) { return kForbidden; });
        }
      }
      for (const Horizon& horizon : term_.horizons_) {
        ServeOthers(horizon);
        Conclude(horizon, reuse, message);
      }
      for (int group = 1; group < groups_; ++group) {
        if ((group & target_bit_) != 0) CopyToTarget(group);
      }
    }
    return work_;
  }

 private:
  static constexpr int kMaxGroups = 1 << kMaxReaders;

  double* NewRow() { return std::exchange(next_row_, next_row_ + size_); }

  template <typename Entry>
  void Set(double* row, Entry entry) {
    const size_t size = size_;
    for (size_t i = 0; i < size; ++i) row[i] = entry(i);
    work_ += 4 + static_cast<int64_t>(size) / 2;
  }

  void LowerToSum(double* row, const double* a, const double* b) {
    Set(row, [=](size_t i) { return std::min(row[i], a[i] + b[i]); });
  }

  // Sets `row` to what the copies' memory and the other readers add.
  void SumMessages(int group, bool lasting, double* row) {
    const Sharing& sharing = sharings_[group];
    const double rent = lasting ? sharing.lasting_rent : sharing.rent;
    const double* const bytes = use_.bytes.data();
    Set(row, [=](size_t i) { return rent * bytes[i]; });
    for (int reader = 0; reader < readers_; ++reader) {
      if (!Has(group & others_, reader)) continue;
      const double* const message =
          lasting ? either_[1 + reader] : messages_[1 + reader];
      Set(row, [=](size_t i) { return row[i] + message[i]; });
    }
  }

  // Leaves in `sum_` the lesser of the two sums, and in `base_` the lasting
  // one.
  void SumEitherWay(int group) {
    SumMessages(group, /*lasting=*/false, sum_);
    if (sharings_[group].lasting_rent == kForbidden) return;
    SumMessages(group, /*lasting=*/true, base_);
    LowerToSum(sum_, base_, served_[0]);
  }

  void PriceCopy(int group) {
    SumEitherWay(group);
    work_ += use_.seconds->ColumnsToRows().MinPlus(
        sum_, use_.weight * sharings_[group].copies, either_[0],
        copied_[group]);
  }

  // The reader's messages for reading the source itself, or null if it cannot.
  const double* InPlace(int reader, const Horizon& horizon) const {
    const TensorUse::Reader& use = use_.readers[reader];
    if (horizon.until < use.held_until) return nullptr;
    return horizon.until >= use.lasting_until ? either_[1 + reader]
                                              : messages_[1 + reader];
  }

  // For each set of the other readers, finds the cheapest way to serve them.
  void ServeOthers(const Horizon& horizon) {
    for (int set = 1; set < groups_; ++set) {
      if ((set & target_bit_) != 0) continue;
      double* const served = served_[set];
      const int first = std::countr_zero(static_cast<unsigned>(set));
      Set(served, [](size_t) { return kForbidden; });
      if (const double* const message = InPlace(first, horizon)) {
        LowerToSum(served, message, served_[set & (set - 1)]);
      }
      for (int group = set; group > 0; group = (group - 1) & set) {
        if (Has(group, first) &&
            sharings_[group].source_until <= horizon.until) {
          LowerToSum(served, copied_[group], served_[set - group]);
        }
      }
    }
  }

  // Lowers the target's costs, except where it reads a copy: those go to
  // `rest_`.
  void Conclude(const Horizon& horizon, int reuse, double reuse_message) {
    const double* const bytes = use_.bytes.data();
    const double rent = horizon.rent;
    const bool reuse_is_target = target_ > readers_;
    const double offset = reuse_is_target ? 0 : reuse_message;
    double* const base = base_;
    Set(base, [=](size_t i) { return offset + rent * bytes[i]; });
    if (target_ == 0) {
      if (!horizon.lasting) LowerToSum(least_, base, served_[others_]);
      if (use_.lasting_from != kNone) {
        LowerToSum(lasting_least_, base, served_[others_]);
      }
      return;
    }
    const double* const source =
        horizon.lasting ? term_.LabelsOf(0).Lasting(messages_[0]) : either_[0];
    Set(base, [=](size_t i) { return base[i] + source[i]; });
    if (reuse_is_target) {
      for (size_t i = 0; i < size_; ++i) {
        least_[reuse] = std::min(least_[reuse], base[i] + served_[others_][i]);
      }
      return;
    }
    const TensorUse::Reader& reader = use_.readers[target_ - 1];
    if (horizon.until >= reader.held_until) {
      LowerToSum(least_, base, served_[others_]);
    }
    if (reader.lasting_until != kNone &&
        horizon.until >= reader.lasting_until) {
      LowerToSum(lasting_least_, base, served_[others_]);
    }
    for (int group = 1; group < groups_; ++group) {
      if ((group & target_bit_) != 0 &&
          sharings_[group].source_until <= horizon.until) {
        LowerToSum(rest_[group], base, served_[others_ & ~group]);
      }
    }
  }

  void CopyToTarget(int group) {
    SumEitherWay(group);
    const double* const wanted = either_[target_];
    double* const both = copied_[group];  // Free, as the group has the target.
    const double* const sum = sum_;
    Set(both, [=](size_t i) { return sum[i] + wanted[i]; });
    work_ += use_.seconds->RowsToColumns().MinPlus(
        rest_[group], use_.weight * sharings_[group].copies, both, product_);
    LowerToSum(least_, product_, sum_);
    if (use_.readers[target_ - 1].lasting_until != kNone) {
      LowerToSum(lasting_least_, product_, base_);
    }
  }

  const TensorTerm& term_;
  const TensorUse& use_;
  const Messages messages_;
  double* const least_;
  double* const lasting_least_;
  const int target_;
  const size_t size_;
  const int readers_;
  const int groups_;
  const int target_bit_;               // If the target is a reader.
  const int others_;                   // All other readers.
  const Sharing* sharings_ = nullptr;  // Of the current reuse.
  int64_t work_ = 0;

  double* next_row_;
  // By port: the lesser message of the plain and the lasting label.
  std::array<const double*, 1 + kMaxReaders> either_;
  // These three are by group, and their rows by the source's placement.
  std::array<double*, kMaxGroups> copied_;  // With one shared placement.
  std::array<double*, kMaxGroups> served_;  // In any way.
  std::array<double*, kMaxGroups> rest_;    // All but the group's copies.
  double* base_;
  double* sum_;
  double* product_;
};

int64_t TensorTerm::Minimize(int target, Messages messages, double* least,
                             std::vector<double>& scratch) const {
  return Minimizer(*this, target, messages, least, scratch).Run();
}

}  // namespace shardplan
