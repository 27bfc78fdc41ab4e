#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "rpc/cluster/view_links.h"
#include "rpc/copies/clients.h"
#include "rpc/copies/row_sender.h"
#include "rpc/server/pserver.h"

namespace cleave {

// One copy of a place: a Pserver, and the log that keeps it equal to the others.
//
// The primary makes a record of each input and of what its pserver observed meanwhile. The other
// copies replay those. No message goes to a trainer until the backup has the record that made it.
// So a trainer has seen nothing that the backup cannot go on from, and a primary that has been
// replaced can say nothing more.
class Copy final : private Network {
 public:
  struct Surroundings {
    Network* network;
    const Clients* clients;
    const ViewLinks* peers;
    const OpRegistry* registry;
    PserverOptions options;
  };

  // Only the copies of the first view start whole.
  Copy(Surroundings surroundings, int place, bool is_whole);

  // Takes the role that the view gives this process.
  void follow(const wire::View::Place& place, ProcessId own);
  // It does no more, and can be destroyed once it is quiet.
  void retire();

  // These five only note what has come.
  void take_from_trainer(Client client, Message message);
  void take_log(Link link, Message message);
  void take_ack(Link link, const wire::Ack& ack);
  void stop(const std::string& reason);
  void keep_trainers(int count);
  // These two throw if this copy can no longer be trusted. The first does all that a primary can.
  void serve();
  // Replays one record, or takes one piece of the primary's state.
  void catch_up();

  [[nodiscard]] bool is_primary() const { return is_primary_; }
  // Of a copy that follows.
  [[nodiscard]] uint64_t since() const { return since_; }
  [[nodiscard]] bool is_behind() const { return !pieces_.empty() || (is_whole_ && !log_.empty()); }
  // Whether it should catch up even if that delays a reply.
  [[nodiscard]] bool is_far_behind() const;
  [[nodiscard]] bool awaits_backup() const { return channels_.holds_any(); }
  // Whether no other thread works on its tables.
  [[nodiscard]] bool is_quiet() const { return !is_sending() && !pserver_.is_at_work(); }
  [[nodiscard]] bool is_sending() const { return sender_ && !sender_->is_done(); }
  // Whether the joining copy has every record that any trainer has heard of, as it will from now
  // on.
  [[nodiscard]] bool has_joined() const;
  // A primary that is to hand over takes no more input, and is ready once the backup has all.
  void pause(bool pauses) { is_paused_ = pauses; }
  [[nodiscard]] bool can_hand_over() const;
  // Whether its pserver has, and the backup knows. One that is cut off takes the trainers for dead.
  [[nodiscard]] bool has_failed() const { return failed_at_ && safe_record() >= *failed_at_; }

  [[nodiscard]] Pserver& pserver() { return pserver_; }

 private:
  struct Input {
    enum Kind : uint8_t { kTick, kMessage, kLoss, kStop, kResize };

    Kind kind = kTick;
    Client client = 0;  // or for kResize, the count
    Message message;
    std::string reason;
  };
  struct Follower {
    wire::View::Copy copy;
    bool has_state = false;  // or it is on its way
    std::optional<uint64_t> awaited_from;
    bool is_joining = false;
    uint64_t acked = 0;
    uint64_t last_read_of_files = 0;  // a record that it must replay before they can be removed
    int64_t backlog_bytes = 0;
  };

  // What its pserver sees.
  Link connect(const std::string& /*address*/) override { return 0; }
  void send(Link link, Message message) override;
  void close(Link link) override { channels_.close(link, records_); }
  LinkHealth health(Link link) override;
  std::optional<LinkEvent> next(Seconds /*patience*/) override { return std::nullopt; }
  Seconds now() override { return now_; }
  void report(const std::string& line) override;

  [[nodiscard]] PserverOptions options_of_pserver();
  // Writes the record, or follows it.
  void run(Input& input, Archive& record);
  void apply(Input& input);
  void transfer(Archive& state);

  // Of the primary.
  void take_over();
  void record(Input input);
  void find_losses();
  void send_state();
  [[nodiscard]] Message log_for(const Follower& follower) const;
  // The last that all copies have which could take over.
  [[nodiscard]] uint64_t safe_record() const;
  void release();

  // Of the others.
  void take_piece(Message piece);
  void acknowledge();

  Surroundings around_;
  int place_;
  // These are the same in every copy.
  Seconds now_ = 0;
  uint64_t records_ = 0;
  Channels channels_;
  Pserver pserver_;
  std::optional<uint64_t> failed_at_;  // that record, or a later one

  uint64_t term_ = 0;
  bool is_primary_ = false;
  bool is_whole_;

  std::optional<Seconds> serves_since_;  // by this process's clock
  Seconds clock_offset_ = 0;
  Seconds ticked_at_ = 0;
  uint64_t asked_at_ = 0;  // the last record that wants an ack
  std::deque<Input> inbox_;
  std::vector<Follower> followers_;
  std::shared_ptr<RowSender> sender_;
  bool is_paused_ = false;
  bool has_stopped_ = false;

  uint64_t since_ = 0;
  Link primary_ = 0;
  std::deque<Message> log_;
  std::deque<Message> pieces_;
  std::vector<Table*> tables_;      // while their rows come
  uint64_t received_ = 0;           // that record
  std::deque<uint64_t> to_replay_;  // the records that read files
  uint64_t pieces_taken_ = 0;
  int64_t backlog_bytes_ = 0;
};

}  // namespace cleave
