#include "core/search/tensor_term.h"

#include <algorithm>
#include <bit>
#include <tuple>
#include <utility>

#include "absl/algorithm/container.h"

namespace shardplan {
namespace {

using solver::kForbidden;

bool Has(int group, int reader) { return (group >> reader & 1) != 0; }

}  // namespace

TensorTerm::TensorTerm(Ports ports, TensorUse use, const Timeline& timeline)
    : Term(std::move(ports)), use_(std::move(use)), timeline_(timeline) {
  for (size_t i = 0; i < use_.readers.size(); ++i) {
    for (const TensorUse::Use& read : use_.readers[i].plain) {
      plain_until_[i] = std::max(plain_until_[i], read.until);
    }
    late_until_[i] = plain_until_[i];
    for (const TensorUse::Use& read : use_.readers[i].late) {
      late_until_[i] = std::max(late_until_[i], read.until);
    }
  }
}

double TensorTerm::Rent(const solver::Multipliers& multipliers, int born,
                        int first, int last) const {
  double rent = multipliers.Over({first, last + 1});
  if (timeline_.Saves({std::max(born, first - 1), last})) {
    timeline_.ForEachPassInFlight(born, [&](Moments pass, int count) {
      rent += count * multipliers.Over({pass.first, pass.last + 1});
    });
  }
  return rent;
}

void TensorTerm::Share(const solver::Multipliers& multipliers,
                       Sharing& sharing) const {
  absl::InlinedVector<const TensorUse::Use*, 16> uses;
  for (int i = 0; i < std::ssize(use_.readers); ++i) {
    if (!Has(sharing.group, i)) continue;
    const TensorUse::Reader& reader = use_.readers[i];
    for (const TensorUse::Use& use :
         Has(sharing.late, i) ? reader.late : reader.plain) {
      uses.push_back(&use);
    }
  }
  absl::c_sort(
      uses, [](const auto* a, const auto* b) { return a->moment < b->moment; });
  const CopyReuse reuse = use_.reuses[sharing.reuse];
  const bool once = reuse == CopyReuse::kAcrossMicrobatches;
  // A reader that this term does not see may have made the copy earlier.
  const bool unsure = !use_.first_reads.empty() && reuse != CopyReuse::kNever;
  const double share =
      reuse == CopyReuse::kNever && use_.reads_apart ? 1 : use_.share;
  for (size_t first = 0, end = 0; first < uses.size(); first = end) {
    const TensorUse::Use& maker = *uses[first];
    const Moments flight =
        unsure ? Moments{maker.moment, maker.moment} : maker.flight;
    const int span = timeline_.SpanOf(reuse, maker.moment);
    int until = flight.last;
    for (; end < uses.size() &&
           timeline_.SpanOf(reuse, uses[end]->moment) == span;
         ++end) {
      until = std::max(until, uses[end]->until);
    }
    double weight = (once ? maker.once_weight : maker.weight)->At(multipliers);
    for (size_t i = 0; unsure && i < use_.weights.size(); ++i) {
      const auto [usual, held] = use_.weights[i];
      weight = std::min(weight, (once ? held : usual)->At(multipliers));
    }
    sharing.copies += share * weight;
    sharing.rent +=
        share * (once ? multipliers.total()
                      : Rent(multipliers, flight.first, flight.first, until));
    if (!unsure) {
      sharing.flights +=
          share * multipliers.Over({flight.first, flight.last + 1});
    }
    if (use_.rent_shares) {
      sharing.rent += (*use_.rent_shares)[sharing.reuse].Extra(
          multipliers, {flight.first, until});
    }
    sharing.source_until =
        unsure ? use_.first_reads[span] : std::max(maker.moment, flight.last);
  }
}

void TensorTerm::FindHorizons(const solver::Multipliers& multipliers) {
  absl::InlinedVector<int, 32> moments = {use_.paid_until};
  for (const Sharing& sharing : sharings_)
    moments.push_back(sharing.source_until);
  for (size_t i = 0; i < use_.readers.size(); ++i) {
    moments.insert(moments.end(), {plain_until_[i], late_until_[i]});
  }
  absl::c_sort(moments);
  moments.erase(std::unique(moments.begin(), moments.end()), moments.end());
  horizons_.clear();
  for (const int until : moments) {
    Horizon horizon = {until, 0, 0};
    if (use_.owns_source) {
      horizon.rent =
          use_.share * Rent(multipliers, use_.born, use_.paid_until + 1, until);
      horizon.late_rent =
          LabelsOf(0).has_bit()
              ? use_.share *
                    multipliers.Over({use_.late_paid_until + 1, until + 1})
              : horizon.rent;
    }
    if (use_.late_from != kNone &&
        std::max(until, use_.paid_until) >= use_.late_from) {
      horizon.rent = kForbidden;
    }
    // Living longer for nothing is always the better choice.
    if (!horizons_.empty() && horizons_.back().rent == horizon.rent &&
        horizons_.back().late_rent == horizon.late_rent) {
      horizons_.pop_back();
    }
    horizons_.push_back(horizon);
  }
}

void TensorTerm::SetMultipliers(const solver::Multipliers& multipliers) {
  int may_be_late = 0;
  for (size_t i = 0; i < use_.readers.size(); ++i) {
    if (!use_.readers[i].late.empty()) may_be_late |= 1 << i;
  }
  sharings_.clear();
  for (size_t reuse = 0; reuse < use_.reuses.size(); ++reuse) {
    for (int group = 1; group < 1 << use_.readers.size(); ++group) {
      for (int late = 0; late <= group; ++late) {
        if ((late & ~(group & may_be_late)) != 0) continue;
        sharings_.push_back({static_cast<uint8_t>(reuse),
                             static_cast<uint8_t>(group),
                             static_cast<uint8_t>(late)});
        Share(multipliers, sharings_.back());
      }
    }
  }
  FindHorizons(multipliers);

  for (Sharing& sharing : sharings_) {
    sharing.source_until =
        absl::c_find_if(horizons_, [&](const Horizon& horizon) {
          return horizon.until >= sharing.source_until;
        })->until;
  }
  const auto product = [](const Sharing& s) {
    return std::tie(s.reuse, s.group, s.source_until, s.copies, s.flights);
  };
  absl::c_sort(sharings_, [&](const Sharing& a, const Sharing& b) {
    return std::pair(product(a), a.late) < std::pair(product(b), b.late);
  });
  for (auto i = std::ssize(sharings_) - 2; i >= 0; --i) {
    if (product(sharings_[i]) != product(sharings_[i + 1])) continue;
    sharings_[i].alike = sharings_[i + 1].alike + 1;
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
        late_least_(term.LabelsOf(target).Late(least)),
        target_(target),
        size_(use_.bytes.size()),
        readers_(static_cast<int>(use_.readers.size())),
        groups_(1 << readers_),
        target_bit_(target >= 1 && target <= readers_ ? 1 << (target - 1) : 0),
        others_(groups_ - 1 - target_bit_) {
    const size_t rows = term.sharings_.size() + groups_ + readers_ + 4;
    if (scratch.size() < rows * size_) scratch.resize(rows * size_);
    next_row_ = scratch.data();
    for (int group = 0; group < groups_; ++group) served_[group] = NewRow();
    base_ = NewRow();
    sum_ = NewRow();
    product_ = NewRow();
    for (int port = 0; port <= readers_; ++port) {
      const LateIndex labels = term.LabelsOf(port);
      const double* const plain = either_[port] = messages[port];
      const double* const late = late_[port] = labels.Late(plain);
      if (!labels.has_bit()) continue;
      double* const row = NewRow();
      Set(row, [=](size_t i) { return std::min(plain[i], late[i]); });
      either_[port] = row;
    }
  }

  int64_t Run() {
    std::fill_n(least_, term_.ports()[target_].label_count, kForbidden);
    Set(served_[0], [](size_t) { return 0.0; });
    const Sharing* next = term_.sharings_.data();
    const Sharing* const end = next + term_.sharings_.size();
    double* const first_row = next_row_;
    for (int reuse = 0; reuse < std::ssize(use_.reuses); ++reuse) {
      const bool chosen = use_.reuses.size() > 1;
      const double message = chosen ? messages_[readers_ + 1][reuse] : 0;
      next_row_ = first_row;
      copied_.clear();
      rests_.clear();
      for (; next != end && next->reuse == reuse; next += next->alike) {
        if (message != kForbidden) Prepare(next);
      }
      if (message == kForbidden) continue;
      for (const Horizon& horizon : term_.horizons_) {
        ServeOthers(horizon);
        Conclude(horizon, reuse, message);
      }
      for (const Row& rest : rests_) CopyToTarget(rest);
    }
    return work_;
  }

 private:
  // For sharings that are alike, by the source's placement.
  struct Row {
    const Sharing* sharing;
    double* costs;
  };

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
  void SumMessages(const Sharing& sharing, double* row) {
    const double rent = sharing.rent;
    const double* const bytes = use_.bytes.data();
    Set(row, [=](size_t i) { return rent * bytes[i]; });
    for (int reader = 0; reader < readers_; ++reader) {
      if (!Has(sharing.group & others_, reader)) continue;
      const double* const message =
          Has(sharing.late, reader) ? late_[1 + reader] : messages_[1 + reader];
      Set(row, [=](size_t i) { return row[i] + message[i]; });
    }
  }

  // Leaves in `sum_` the least such sum of the sharings that are alike.
  void SumLeast(const Sharing* alike) {
    SumMessages(alike[0], sum_);
    for (int i = 1; i < alike->alike; ++i) {
      SumMessages(alike[i], base_);
      LowerToSum(sum_, base_, served_[0]);
    }
  }

  // A product over (min, +) with what each reshard's time and buffer cost.
  void Multiply(const Sharing& sharing, solver::Matrix::View view,
                const double* in, const double* wanted, double* out) {
    if (sharing.flights == 0) {
      work_ += view.MinPlus(in, sharing.copies, wanted, out);
      return;
    }
    const double* const bytes = use_.bytes.data();
    const double copies = sharing.copies;
    const double flights = sharing.flights;
    const double local = use_.local_seconds;
    std::fill_n(out, size_, kForbidden);
    for (size_t from = 0; from < size_; ++from) {
      if (in[from] == kForbidden) continue;
      const double* const seconds = view.From(from);
      Set(out, [=, offset = in[from], own = bytes[from]](size_t i) {
        const double buffer = flights * std::max(own, bytes[i]);
        return std::min(out[i], offset + copies * seconds[i] +
                                    (seconds[i] > local ? buffer : 0));
      });
    }
  }

  void Prepare(const Sharing* alike) {
    double* const row = NewRow();
    if ((alike->group & target_bit_) != 0) {
      Set(row, [](size_t) { return kForbidden; });
      rests_.push_back({alike, row});
      return;
    }
    SumLeast(alike);
    Multiply(*alike, use_.seconds->ColumnsToRows(), sum_, either_[0], row);
    copied_.push_back({alike, row});
  }

  // The reader's messages for reading the source itself, or null if it cannot.
  const double* InPlace(int reader, const Horizon& horizon) const {
    if (horizon.until < term_.plain_until_[reader]) return nullptr;
    return horizon.until >= term_.late_until_[reader] ? either_[1 + reader]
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
      for (const auto& [sharing, costs] : copied_) {
        if (Has(sharing->group, first) && (sharing->group & ~set) == 0 &&
            sharing->source_until <= horizon.until) {
          LowerToSum(served, costs, served_[set - sharing->group]);
        }
      }
    }
  }

  // Lowers `row` to what the source costs until the horizon, plus `more`.
  void LowerToSource(double* row, double rent, double offset,
                     const double* more) {
    if (rent == kForbidden) return;
    const double* const bytes = use_.bytes.data();
    Set(row, [=](size_t i) {
      return std::min(row[i], offset + rent * bytes[i] + more[i]);
    });
  }

  // Lowers the target's costs, except where it reads a copy: those go to
  // `rests_`.
  void Conclude(const Horizon& horizon, int reuse, double reuse_message) {
    const bool reuse_is_target = target_ > readers_;
    const double offset = reuse_is_target ? 0 : reuse_message;
    const bool may_be_late = term_.LabelsOf(0).has_bit();
    if (target_ == 0) {
      LowerToSource(least_, horizon.rent, offset, served_[others_]);
      if (may_be_late) {
        LowerToSource(late_least_, horizon.late_rent, offset, served_[others_]);
      }
      return;
    }
    Set(base_, [](size_t) { return kForbidden; });
    LowerToSource(base_, horizon.rent, offset, messages_[0]);
    if (may_be_late) LowerToSource(base_, horizon.late_rent, offset, late_[0]);
    if (reuse_is_target) {
      for (size_t i = 0; i < size_; ++i) {
        least_[reuse] = std::min(least_[reuse], base_[i] + served_[others_][i]);
      }
      return;
    }
    if (horizon.until >= term_.plain_until_[target_ - 1]) {
      LowerToSum(least_, base_, served_[others_]);
    }
    if (late_least_ != least_ &&
        horizon.until >= term_.late_until_[target_ - 1]) {
      LowerToSum(late_least_, base_, served_[others_]);
    }
    for (const auto& [sharing, costs] : rests_) {
      if (sharing->source_until > horizon.until) continue;
      LowerToSum(costs, base_, served_[others_ & ~sharing->group]);
    }
  }

  void CopyToTarget(const Row& rest) {
    const Sharing* const alike = rest.sharing;
    SumLeast(alike);
    const double* const wanted = either_[target_];
    const double* const sum = sum_;
    Set(base_, [=](size_t i) { return sum[i] + wanted[i]; });
    Multiply(*alike, use_.seconds->RowsToColumns(), rest.costs, base_,
             product_);
    for (int i = 0; i < alike->alike; ++i) {
      if (alike->alike > 1) SumMessages(alike[i], sum_);
      LowerToSum((alike[i].late & target_bit_) != 0 ? late_least_ : least_,
                 product_, sum_);
    }
  }

  const TensorTerm& term_;
  const TensorUse& use_;
  const Messages messages_;
  double* const least_;
  double* const late_least_;
  const int target_;
  const size_t size_;
  const int readers_;
  const int groups_;
  const int target_bit_;  // If the target is a reader.
  const int others_;      // All other readers.
  int64_t work_ = 0;

  double* next_row_;
  // By port: the messages of the late labels, and the lesser of the two kinds.
  std::array<const double*, 1 + kMaxReaders> late_;
  std::array<const double*, 1 + kMaxReaders> either_;
  std::array<double*, 1 << kMaxReaders> served_;  // By set of readers.
  // Of the current reuse: the groups without the target, and for those with it,
  // all but their copies.
  absl::InlinedVector<Row, 48> copied_;
  absl::InlinedVector<Row, 48> rests_;
  double* base_;
  double* sum_;
  double* product_;
};

int64_t TensorTerm::Minimize(int target, Messages messages, double* least,
                             std::vector<double>& scratch) const {
  return Minimizer(*this, target, messages, least, scratch).Run();
}

}  // namespace shardplan
