#include "server/codec/sort_maps.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "server/codec/wire.h"
#include "shardplan/v1/graph.pb.h"

namespace shardplan::server {
namespace {

using ::google::protobuf::Struct;
using Request = v1::PlanGraphRequest;

// A longer map is left alone, so that sorting takes little memory.
constexpr size_t kMostEntries = 4096;
constexpr int kKeyFieldNumber = 1;

// Visits the values of one length-delimited field, up to the first malformed
// byte. The decoder reports that.
template <typename Visit>
void ForEach(absl::string_view message, int number, Visit visit) {
  ForEachField<Request>(message, [&](const WireField& field) {
    if (field.number == number && field.payload) visit(field);
    return absl::OkStatus();
  }).IgnoreError();
}

class MapSorter {
 public:
  explicit MapSorter(std::string& request) : request_(request) {}

  // Sorts field `number` of `message`, which lies within the request.
  void Sort(absl::string_view message, int number) {
    entries_.clear();
    bool sortable = true;
    ForEach(message, number, [&](const WireField& field) {
      sortable &= entries_.size() < kMostEntries &&
                  (entries_.empty() ||
                   entries_.back().bytes.end() == field.bytes.begin());
      if (sortable) entries_.push_back({KeyOf(*field.payload), field.bytes});
    });
    const auto by_key = [](const Entry& a, const Entry& b) {
      return a.key < b.key;
    };
    if (!sortable || std::is_sorted(entries_.begin(), entries_.end(), by_key)) {
      return;
    }
    const size_t start = entries_.front().bytes.data() - request_.data();
    // Stable, because the last entry for a key is the one that counts.
    std::stable_sort(entries_.begin(), entries_.end(), by_key);
    std::string sorted;
    for (const Entry& entry : entries_) absl::StrAppend(&sorted, entry.bytes);
    sorted.copy(&request_[start], sorted.size());
  }

 private:
  struct Entry {
    absl::string_view key;
    absl::string_view bytes;
  };

  static absl::string_view KeyOf(absl::string_view entry) {
    absl::string_view key;
    ForEach(entry, kKeyFieldNumber,
            [&key](const WireField& field) { key = *field.payload; });
    return key;
  }

  std::string& request_;
  std::vector<Entry> entries_;
};

}  // namespace

void SortMaps(std::string& plan_request) {
  MapSorter sorter(plan_request);
  const auto sort_attrs = [&](const WireField& node) {
    ForEach(*node.payload, v1::Graph::Node::kAttrsFieldNumber,
            [&](const WireField& attrs) {
              sorter.Sort(*attrs.payload, Struct::kFieldsFieldNumber);
            });
  };
  ForEach(plan_request, Request::kGraphFieldNumber,
          [&](const WireField& graph) {
            ForEach(*graph.payload, v1::Graph::kNodesFieldNumber, sort_attrs);
          });
  ForEach(plan_request, Request::kCustomRulesFieldNumber,
          [&](const WireField& rule) {
            sorter.Sort(*rule.payload, v1::CustomRule::kSizesFieldNumber);
          });
}

}  // namespace shardplan::server
