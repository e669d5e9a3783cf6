#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tests/server/support/messages.h"
#include "tests/server/support/server_fixture.h"

namespace shardplan {
namespace {

using LocateTest = ServerFixture;
using Located = v1::LocateShardsResponse;

// "id:offset+shape" for each shard.
std::string ShardsText(const Located& located) {
  return absl::StrJoin(
      located.shards(), " ", [](std::string* out, const Located::Shard& shard) {
        absl::StrAppend(out, shard.process_id(), ":",
                        absl::StrJoin(shard.offset(), ","), "+",
                        absl::StrJoin(shard.shape(), ","));
      });
}

// "(0,2)(1,3)" for each mesh dim.
std::string GroupsText(const Located& located) {
  return absl::StrJoin(
      located.groups(), " ", [](std::string* out, const Located::Groups& dim) {
        for (const Located::Group& group : dim.groups()) {
          absl::StrAppend(out, "(", absl::StrJoin(group.process_ids(), ","),
                          ")");
        }
      });
}

TEST_F(LocateTest, FindsShardsAndGroups) {
  constexpr char kAllGroups[] = "(0,2)(1,3) (0,1)(2,3)";
  const struct {
    absl::string_view why, request, shards, groups;
  } kCases[] = {
      {"one uneven cut",
       "process_mesh { shape: 4 } tensor { shape: 10 dist_attr { "
       "dims_mapping: 0 } }",
       "0:0+3 1:3+3 2:6+3 3:9+1", "(0,1,2,3)"},
      {"uneven cuts nest",
       "tensor { shape: 10 dist_attr { multi_dims_mapping { mesh_dims: [0, 1] "
       "} } }",
       "0:0+3 1:3+2 2:5+3 3:8+2", kAllGroups},
      {"the first cut is the outer one",
       "tensor { shape: 10 dist_attr { multi_dims_mapping { mesh_dims: [1, 0] "
       "} } }",
       "0:0+3 1:5+3 2:3+2 3:8+2", kAllGroups},
      {"an empty shard lies at the end of the piece it was cut from",
       "tensor { shape: 2 dist_attr { multi_dims_mapping { mesh_dims: [0, 1] } "
       "} }",
       "0:0+1 1:1+0 2:1+1 3:2+0", kAllGroups},
      {"an empty shard never starts past the end",
       "process_mesh { shape: 4 } tensor { shape: 5 dist_attr { "
       "dims_mapping: 0 } }",
       "0:0+2 1:2+2 2:4+1 3:5+0", "(0,1,2,3)"},
      {"a partial cuts nothing, and a whole dim may be unknown",
       "tensor { shape: [-1, 4] dist_attr { dims_mapping: [-1, 1] partial {} } "
       "}",
       "0:0,0+-1,2 1:0,2+-1,2 2:0,0+-1,2 3:0,2+-1,2", kAllGroups},
      {"a scalar", "tensor {}", "0:+ 1:+ 2:+ 3:+", kAllGroups},
      {"the largest size does not overflow",
       "process_mesh { shape: 3 } process_ids: 2 tensor { "
       "shape: 4611686018427387904 dist_attr { dims_mapping: 0 } }",
       "2:3074457345618258604+1537228672809129300", "(0,1,2)"},
      {"custom ids, in the mesh's order",
       "process_mesh { shape: [2, 2] process_ids: [9, 4, 70, 1] } "
       "tensor { shape: 4 dist_attr { dims_mapping: 0 } }",
       "9:0+2 4:0+2 70:2+2 1:2+2", "(9,70)(4,1) (9,4)(70,1)"},
      {"listed processes in the request's order, and only their groups",
       "process_mesh { shape: [2, 3] } process_ids: [5, 3] "
       "tensor { shape: 6 dist_attr { dims_mapping: 1 } }",
       "5:4+2 3:0+2", "(0,3)(2,5) (3,4,5)"},
      {"a listed custom id",
       "process_mesh { shape: [2, 2] process_ids: [9, 4, 70, 1] } "
       "process_ids: 1 tensor { shape: 4 dist_attr { dims_mapping: 0 } }",
       "1:2+2", "(4,1) (70,1)"},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.why);
    const auto located =
        FromReply<Located>(Call(kLocateShards, LocateBytes(c.request)));
    EXPECT_EQ(ShardsText(located), c.shards);
    EXPECT_EQ(GroupsText(located), c.groups);
  }
}

TEST_F(LocateTest, ShardsOfAMillionProcessesTileTheTensor) {
  const auto located = FromReply<Located>(Call(kLocateShards, LocateBytes(R"(
      process_mesh { shape: [1024, 1024] }
      tensor { shape: 3000001
               dist_attr { multi_dims_mapping { mesh_dims: [0, 1] } } })")));
  ASSERT_EQ(located.shards_size(), 1 << 20);
  int64_t next_id = 0;
  int64_t end = 0;
  for (const Located::Shard& shard : located.shards()) {
    ASSERT_TRUE(shard.process_id() == next_id++ && shard.offset(0) == end)
        << shard.ShortDebugString();
    end += shard.shape(0);
  }
  EXPECT_EQ(end, 3000001);
  ASSERT_EQ(located.groups_size(), 2);
  for (const Located::Groups& dim : located.groups()) {
    ASSERT_EQ(dim.groups_size(), 1024);
    ASSERT_EQ(dim.groups(1023).process_ids_size(), 1024);
    EXPECT_EQ(dim.groups(1023).process_ids(1023), (1 << 20) - 1);
  }
}

TEST_F(LocateTest, RefusesWhatCannotBeLocated) {
  const struct {
    absl::string_view why, request, field, detail;
  } kCases[] = {
      {"no tensor", "", "tensor", "required"},
      {"an absent tensor", "tensor { absent: true }", "tensor.absent",
       "present"},
      {"a cut of an unknown size",
       "tensor { shape: [4, -1] dist_attr { dims_mapping: [-1, 0] } }",
       "tensor.shape[1]", "known size"},
      {"a bad placement", "tensor { shape: 4 dist_attr { dims_mapping: 2 } }",
       "tensor.dist_attr.dims_mapping[0]", "the mesh has 2 dims"},
      {"a bad mesh", "process_mesh { shape: 0 } tensor {}",
       "process_mesh.shape[0]", "got 0"},
      {"an id past the mesh", "tensor {} process_ids: [0, 4]", "process_ids[1]",
       "no such process"},
      {"a position in place of an id",
       "process_mesh { shape: 2 process_ids: [7, 8] } tensor {} process_ids: 0",
       "process_ids[0]", "no such process"},
      {"a negative id", "tensor {} process_ids: -1", "process_ids[0]",
       "got -1"},
      {"an id twice", "tensor {} process_ids: [1, 1]", "process_ids", "twice"},
      {"more ids than processes", "tensor {} process_ids: [0, 1, 2, 3, 4]",
       "process_ids", "4 processes"},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.why);
    ExpectError(Call(kLocateShards, LocateBytes(c.request)).status(),
                absl::StatusCode::kInvalidArgument, c.field, c.detail);
  }
}

}  // namespace
}  // namespace shardplan
