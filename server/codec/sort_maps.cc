#include "server/codec/sort_maps.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "server/codec/wire.h"
#include "shardplan/v1/graph.pb.h"
#include "shardplan/v1/job.pb.h"

namespace shardplan::server {
namespace {

using ::google::protobuf::ListValue;
using ::google::protobuf::Struct;
using ::google::protobuf::Value;
using Request = v1::PlanGraphRequest;

// A longer map is left alone, so that sorting takes little memory.
constexpr size_t kMostEntries = 4096;
constexpr int kKeyFieldNumber = 1;
constexpr int kValueFieldNumber = 2;
// Protobuf does not parse values that are nested deeper.
constexpr int kMostDepth = 50;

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

  // Sorts a Struct, and all those within it.
  void SortStruct(absl::string_view message, int depth = 0) {
    ForEach(message, Struct::kFieldsFieldNumber, [&](const WireField& entry) {
      SortValues(*entry.payload, kValueFieldNumber, depth);
    });
    Sort(message, Struct::kFieldsFieldNumber);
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

  // Field `number` of `message` holds Values.
  void SortValues(absl::string_view message, int number, int depth) {
    if (depth == kMostDepth) return;
    const auto sort_struct = [&](const WireField& object) {
      SortStruct(*object.payload, depth + 1);
    };
    const auto sort_list = [&](const WireField& list) {
      SortValues(*list.payload, ListValue::kValuesFieldNumber, depth + 1);
    };
    ForEach(message, number, [&](const WireField& value) {
      ForEach(*value.payload, Value::kStructValueFieldNumber, sort_struct);
      ForEach(*value.payload, Value::kListValueFieldNumber, sort_list);
    });
  }

  std::string& request_;
  std::vector<Entry> entries_;
};

}  // namespace

void SortGraphMaps(std::string& plan_graph_request) {
  MapSorter sorter(plan_graph_request);
  const auto sort_attrs = [&](const WireField& node) {
    ForEach(*node.payload, v1::Graph::Node::kAttrsFieldNumber,
            [&](const WireField& attrs) {
              sorter.Sort(*attrs.payload, Struct::kFieldsFieldNumber);
            });
  };
  ForEach(plan_graph_request, Request::kGraphFieldNumber,
          [&](const WireField& graph) {
            ForEach(*graph.payload, v1::Graph::kNodesFieldNumber, sort_attrs);
          });
  ForEach(plan_graph_request, Request::kCustomRulesFieldNumber,
          [&](const WireField& rule) {
            sorter.Sort(*rule.payload, v1::CustomRule::kSizesFieldNumber);
          });
}

void SortJobMaps(std::string& plan_job_request) {
  MapSorter sorter(plan_job_request);
  ForEach(plan_job_request, v1::PlanJobRequest::kModelFieldNumber,
          [&](const WireField& model) { sorter.SortStruct(*model.payload); });
}

}  // namespace shardplan::server
