/* The change of views, for one partition on three pservers. test_view_model.py checks it.
 *
 * Each simplification allows more runs than the real protocol, or checks more of them:
 * - There is no set of members. A process without a role is a spare, so one view may expel a
 *   process and let it join again.
 * - A reply counts as received from the moment when the primary may release it.
 * - A copy is its log, so the records that it holds count as applied.
 * - With ANY_TRAINER, trainers have no state, and any push may reach any primary at any time.
 *
 * Links keep their order. A message waits until its receiver knows the view that it belongs to.
 */

#ifndef VIEWS
#define VIEWS 3 /* The number of the last view. At most 5. */
#endif
#ifndef CRASHES
#define CRASHES 0
#endif
#ifndef PUSHES
#define PUSHES 2 /* At most 4. Trainer 0 sends pushes 1 and 3, and trainer 1 sends 2 and 4. */
#endif

#define NONE 15

/* A log is a number with one octal digit for each push. The first push is the lowest digit. */
#define LENGTH(log) ((log > 0) + (log > 7) + (log > 63) + (log > 511))
#define FIRST(log, n) (log & ((1 << 3 * (n)) - 1))
#define AT(log, i) ((log >> 3 * (i)) & 7)
#define HAS(log, x) (AT(log, 0) == x || AT(log, 1) == x || AT(log, 2) == x || AT(log, 3) == x)
#define IS_PREFIX(a, b) (a == FIRST(b, LENGTH(a)))
#define KEEPS(a, b, x) (!HAS(a, x) || HAS(b, x))
#define IS_SUBSET(a, b) (KEEPS(a, b, 1) && KEEPS(a, b, 2) && KEEPS(a, b, 3) && KEEPS(a, b, 4))

typedef View {
  unsigned number : 4;
  unsigned primary : 4;
  unsigned term : 4;
  unsigned backup : 4;
  unsigned joining : 4;
  unsigned since : 4 /* Of the joining copy. */
}

/* A stream is what one primary sends to one copy. Its number is that of the view that began it,
 * and stays the same when the joining copy becomes the backup. */
typedef Pserver {
  View view;
  short log;
  bool crashed;
  byte stream;    /* As a copy. The rest is for a primary. */
  byte stream_to[3];
  byte acked[3];
  byte mark;      /* The length of the log when it began to await the joining copy. */
  byte inherited; /* The length of the log when its term began. */
  bool stopped    /* For a handover. */
}

/* Spin reports a send to a full link as an error, so this bound hides no run. */
#ifdef BUG_NO_FENCING
#define CAPACITY (2 * PUSHES + VIEWS)
#else
#define CAPACITY (PUSHES + VIEWS)
#endif

mtype = { STATE, RECORD, STATE_ACK, RECORD_ACK }

View file[VIEWS + 1];
byte newest;
Pserver ps[3];
chan link[6] = [CAPACITY] of { mtype, byte, byte, short }; /* Kind, term, stream, value. */
byte trainer_term[2];
byte replies[2];
byte crashes;
bool any_taken;
short answered; /* The longest history that a reply has reflected. */

hidden byte i, n, kind, term, stream;
hidden short value;
/* Spin prints the text of a failed assertion, so each property has a name. */
hidden byte nothing_is_lost, nothing_is_applied_twice, there_is_one_history;
hidden byte every_push_is_answered, the_goal_is_not_reached;

#define LINK(from, to) link[2 * (from) + ((to) + 2 - (from)) % 3]
#define ME ps[_pid]
#define MINE ps[_pid].view
#define LAST file[newest]
#define NEXT file[MINE.number + 1]
#define IS_PRIMARY (!ME.crashed && MINE.primary == _pid)
#define HAS_ROLE(v, p) (v.primary == p || v.backup == p || v.joining == p)

#ifdef BUG_EARLY_REPLY
#define BACKUP_HAS(p) 4
#else
#define BACKUP_HAS(p) (ps[p].view.backup == NONE -> 4 : ps[p].acked[ps[p].view.backup])
#endif
#define JOINING_HAS(p) (ps[p].mark == NONE -> 4 : ps[p].acked[ps[p].view.joining])
#define RELEASED(p) FIRST(FIRST(ps[p].log, BACKUP_HAS(p)), JOINING_HAS(p))

inline require(property, condition) {
  property = condition;
  assert(property)
}

#define SET(v, a, b, c, d, e, f) \
  v.number = a; v.primary = b; v.term = c; v.backup = d; v.joining = e; v.since = f

inline append(push) {
  require(nothing_is_applied_twice, !HAS(ME.log, push));
  ME.log = ME.log | (push << 3 * LENGTH(ME.log))
}

inline release() {
  if
  :: IS_PRIMARY ->
    value = RELEASED(_pid);
    require(there_is_one_history, IS_PREFIX(value, answered) || IS_PREFIX(answered, value));
    answered = (value > answered -> value : answered)
  :: else
  fi
}

/* Messages that can have no effect any more go at once, which saves most of the states. */
#ifdef BUG_NO_FENCING
#define OLD_TERM_PASSES(p) (kind == RECORD && term < ps[p].view.term && HAS_ROLE(ps[p].view, p))
#else
#define OLD_TERM_PASSES(p) false
#endif
#ifdef BUG_ACK_OF_OLD_STREAM
#define IS_STREAM_TO(p, from) (ps[p].stream_to[from] != NONE)
#else
#define IS_STREAM_TO(p, from) (ps[p].stream_to[from] == stream)
#endif
#define TAKES(p, from) (kind == STATE || kind == RECORD -> \
  (from == ps[p].view.primary && term == ps[p].view.term && stream == ps[p].stream) || \
    OLD_TERM_PASSES(p) : \
  term == ps[p].view.term && IS_STREAM_TO(p, from))
#define IS_DEAD(p, from) (ps[p].crashed || (stream <= ps[p].view.number && !TAKES(p, from)))

inline send(to, what, its_term, its_stream, its_value) {
  kind = what; term = its_term; stream = its_stream; value = its_value;
  if
  :: IS_DEAD(to, _pid)
  :: else -> LINK(_pid, to)!kind, term, stream, value
  fi
}

inline drop_dead_messages() {
  for (i : 0 .. 2) {
    n = (i == _pid -> 0 : len(LINK(i, _pid)));
    do
    :: n > 0 ->
      n--;
      LINK(i, _pid)?kind, term, stream, value;
      if
      :: IS_DEAD(_pid, i)
      :: else -> LINK(i, _pid)!kind, term, stream, value
      fi
    :: else -> break
    od
  }
}

#define CAN_RECEIVE(from) (len(LINK(from, _pid)) > 0 && IS_DUE(LINK(from, _pid)))
#define IS_DUE(c) (c?[_, _, 0, _] || DUE(c, 1) || DUE(c, 2) || DUE(c, 3) || DUE(c, 4) || DUE(c, 5))
#define DUE(c, view) (view <= MINE.number && c?[_, _, view, _])

/* A record's value is its position times 8, plus its push. */
inline receive(from) {
  LINK(from, _pid)?kind, term, stream, value;
  if
  :: kind == STATE -> ME.log = value; send(from, STATE_ACK, term, stream, LENGTH(value))
  :: kind == RECORD ->
    if
    :: term == MINE.term && value / 8 == LENGTH(ME.log) + 1 -> append(value % 8)
    :: else
    fi;
    send(from, RECORD_ACK, term, stream, value / 8)
  :: kind == STATE_ACK ->
    ME.acked[from] = value;
    ME.mark = (MINE.joining == from -> LENGTH(ME.log) : ME.mark)
  :: kind == RECORD_ACK -> ME.acked[from] = value
  fi;
  release()
}

/* A message may arrive after its trainer has gone on to a later term. */
#ifdef ANY_TRAINER
#define WAS_SENT(push) true
#else
#define WAS_SENT(push) (trainer_term[(push - 1) % 2] >= MINE.term)
#endif
#ifdef BUG_REPEAT_APPLIED
#define IS_NEW(push) \
  (!HAS(ME.log, push) || \
   (HAS(FIRST(ME.log, ME.inherited), push) && replies[(push - 1) % 2] < (push + 1) / 2))
#else
#define IS_NEW(push) (!HAS(ME.log, push))
#endif
/* Two trainers with as many pushes are alike, so trainer 0 may as well be the first. */
#define CAN_TAKE(push) (push <= PUSHES && IS_PRIMARY && !ME.stopped && WAS_SENT(push) && \
  IS_NEW(push) && (push <= 2 || HAS(ME.log, push - 2)) && (push == 1 || any_taken || PUSHES == 3))

inline take(push) {
  any_taken = true;
  append(push);
  for (i : 0 .. 2) {
    if
    :: ME.stream_to[i] != NONE ->
      send(i, RECORD, MINE.term, ME.stream_to[i], 8 * LENGTH(ME.log) + push)
    :: else
    fi
  }
  release()
}

/* No process can learn these views any more, and states that differ only in them are alike. */
#define IS_PAST(p, v) (ps[p].crashed || ps[p].view.number >= v)
inline forget_old_views() {
#ifdef ANY_TRAINER
#define TRAINERS_ARE_PAST(v) true
#else
#define TRAINERS_ARE_PAST(v) (file[v].term <= trainer_term[0] && file[v].term <= trainer_term[1])
#endif
  for (i : 0 .. newest - 1) {
    if
    :: IS_PAST(0, i) && IS_PAST(1, i) && IS_PAST(2, i) && TRAINERS_ARE_PAST(i) ->
      SET(file[i], 0, 0, 0, 0, 0, 0)
    :: else
    fi
  }
}

#define CAN_ADOPT(v) (!ME.crashed && MINE.number < v && v <= newest)

inline adopt(v) {
  n = (file[v].term != MINE.term);
  SET(MINE, v, file[v].primary, file[v].term, file[v].backup, file[v].joining, file[v].since);
  ME.stopped = false;
  if
  :: !HAS_ROLE(MINE, _pid) -> ME.log = 0; ME.stream = NONE
  :: MINE.joining == _pid && MINE.since != ME.stream -> ME.log = 0; ME.stream = MINE.since
  :: MINE.backup == _pid && n -> ME.stream = MINE.term
  :: MINE.primary == _pid -> ME.stream = NONE
  :: else
  fi;
#if defined(BUG_REPEAT_APPLIED) || defined(BUG_REPEAT_NOT_ANSWERED) || defined(GOAL)
  ME.inherited = (n -> LENGTH(ME.log) : ME.inherited);
#endif
  ME.mark = (IS_PRIMARY && MINE.joining != NONE -> ME.mark : NONE);
  for (i : 0 .. 2) {
    if
    :: !IS_PRIMARY || (i != MINE.backup && i != MINE.joining) ->
      ME.stream_to[i] = NONE; ME.acked[i] = 0
    :: IS_PRIMARY && i == MINE.joining && ME.stream_to[i] != MINE.since ->
      ME.stream_to[i] = MINE.since; ME.acked[i] = 0; ME.mark = NONE;
      send(i, STATE, MINE.term, MINE.since, ME.log)
    :: IS_PRIMARY && i == MINE.backup && n ->
      /* Only a handover begins a term with a backup, and then both have the same log. */
      ME.stream_to[i] = MINE.term; ME.acked[i] = LENGTH(ME.log)
    :: else
    fi
  }
  drop_dead_messages();
  forget_old_views();
  release()
}

/* A proposal that loses the race changes nothing. The winner too learns the outcome late. */
#ifdef BUG_NO_ATOMIC_CREATE
#define CAN_CREATE (!ME.crashed && MINE.number < VIEWS && MINE.number + 1 >= newest)
#else
#define CAN_CREATE (!ME.crashed && MINE.number < VIEWS && MINE.number == newest)
#endif
#define NEW (MINE.number + 1)
#define CAN_EXPEL(p) (CAN_CREATE && HAS_ROLE(MINE, p) && (p != MINE.primary || MINE.backup != NONE))
#define CAN_ADD(v, p) (v.joining == NONE && !HAS_ROLE(v, p))

#ifdef BUG_EARLY_BACKUP
#define HAS_CAUGHT_UP (ME.mark != NONE)
#else
#define HAS_CAUGHT_UP (ME.mark != NONE && ME.acked[MINE.joining] >= ME.mark)
#endif
#ifdef BUG_EARLY_HANDOVER
#define IS_DRAINED true
#else
#define IS_DRAINED (ME.acked[MINE.backup] == LENGTH(ME.log))
#endif

/* With GOAL, spin must find a run that has these events in order and then answers every push.
 * GOAL has one digit in base 4 for each event. */
#define FAILOVER 1
#define NEW_BACKUP 2
#define HANDOVER 3
#ifdef GOAL
byte events;
#define NOTE(event) events = 4 * events + event
#else
#define NOTE(event) skip
#endif

inline create(primary_, term_, backup_, joining_, since_) {
  SET(NEXT, NEW, primary_, term_, backup_, joining_, since_);
  newest = NEW
}

inline expel(p) {
  if
  :: p == MINE.primary -> create(MINE.backup, NEW, NONE, NONE, 0); NOTE(FAILOVER)
  :: p == MINE.backup -> create(MINE.primary, MINE.term, NONE, MINE.joining, MINE.since)
  :: p == MINE.joining -> create(MINE.primary, MINE.term, MINE.backup, NONE, 0)
  fi
}

inline maybe_add_spare() {
  if
  :: CAN_ADD(LAST, 0) -> LAST.joining = 0; LAST.since = newest
  :: CAN_ADD(LAST, 1) -> LAST.joining = 1; LAST.since = newest
  :: CAN_ADD(LAST, 2) -> LAST.joining = 2; LAST.since = newest
  :: true
  fi
}

inline crash() {
  crashes++;
  ME.crashed = true;
  SET(MINE, 0, NONE, 0, NONE, NONE, 0);
  ME.log = 0; ME.stream = NONE; ME.mark = NONE; ME.stopped = false;
  for (i : 0 .. 2) { ME.stream_to[i] = NONE; ME.acked[i] = 0 }
  drop_dead_messages();
  forget_old_views()
}

#define LEFT ((_pid + 1) % 3)
#define RIGHT ((_pid + 2) % 3)
bool started;

active [3] proctype pserver() {
  byte pick;
  started;
end:
  do
  :: atomic {
      if
      :: CAN_RECEIVE(LEFT) -> pick = LEFT
      :: CAN_RECEIVE(RIGHT) -> pick = RIGHT
      fi;
      d_step { receive(pick); pick = 0 }
    }
  :: atomic {
      if
      :: CAN_TAKE(1) -> pick = 1
      :: CAN_TAKE(2) -> pick = 2
      :: CAN_TAKE(3) -> pick = 3
      :: CAN_TAKE(4) -> pick = 4
      fi;
      d_step { take(pick); pick = 0 }
    }
  :: atomic {
      CAN_ADOPT(newest);
      pick = MINE.number + 1;
      do
      :: pick < newest -> pick++
      :: break
      od;
      skip;
      d_step { adopt(pick); pick = 0 }
    }
  :: atomic {
      if
      :: CAN_EXPEL(LEFT) -> pick = LEFT
      :: CAN_EXPEL(RIGHT) -> pick = RIGHT
      fi;
      d_step { expel(pick); pick = 0 }
      maybe_add_spare()
    }
  :: d_step {
      CAN_CREATE && MINE.backup != NONE && MINE.joining == NONE;
      create(MINE.primary, MINE.term, MINE.backup, 3 - MINE.primary - MINE.backup, NEW)
    }
  :: atomic {
      CAN_CREATE && MINE.backup == NONE && MINE.joining == NONE;
      if
      :: create(MINE.primary, MINE.term, NONE, (MINE.primary + 1) % 3, NEW)
      :: create(MINE.primary, MINE.term, NONE, (MINE.primary + 2) % 3, NEW)
      fi
    }
  :: d_step {
      CAN_CREATE && IS_PRIMARY && HAS_CAUGHT_UP;
      create(_pid, MINE.term, MINE.joining, NONE, 0);
      NOTE(NEW_BACKUP)
    }
  /* Stopping earlier adds no runs, because a primary may always be slow to take a message. */
  :: d_step {
      CAN_CREATE && IS_PRIMARY && MINE.backup != NONE && MINE.joining == NONE && IS_DRAINED;
      ME.stopped = true;
      create(MINE.backup, NEW, _pid, NONE, 0);
      NOTE(HANDOVER)
    }
  :: d_step { !ME.crashed && crashes < CRASHES; crash(); skip }
  od
}

#ifndef ANY_TRAINER
#define T (_pid - 3)
#define AWAITED (2 * replies[T] + T + 1)
/* A new primary does not apply a repeated push, but it must answer it. */
#ifdef BUG_REPEAT_NOT_ANSWERED
#define IS_OWED(p) (!HAS(FIRST(ps[p].log, ps[p].inherited), AWAITED))
#else
#define IS_OWED(p) true
#endif
#define REPLIES(p) (ps[p].view.primary == p && ps[p].view.term == trainer_term[T] && \
  AWAITED <= PUSHES && HAS(RELEASED(p), AWAITED) && IS_OWED(p))
#define IS_NEW_TERM(v) (v <= newest && file[v].term == v && trainer_term[T] < v)

active [2] proctype trainer() {
end:
  do
  :: d_step { started && (REPLIES(0) || REPLIES(1) || REPLIES(2)); replies[T]++ }
  :: atomic {
      if
      :: IS_NEW_TERM(1) -> trainer_term[T] = 1
      :: IS_NEW_TERM(2) -> trainer_term[T] = 2
      :: IS_NEW_TERM(3) -> trainer_term[T] = 3
      :: IS_NEW_TERM(4) -> trainer_term[T] = 4
      :: IS_NEW_TERM(5) -> trainer_term[T] = 5
      fi;
      d_step { forget_old_views(); skip }
    }
  od
}
#define ALL_ANSWERED (replies[0] + replies[1] == PUSHES)
#else
#define ALL_ANSWERED (LENGTH(answered) == PUSHES)
#endif

#define IS_EXCUSED(p) (p == NONE || ps[p].crashed)
#define IN_BOTH(relation) \
  ((IS_EXCUSED(LAST.primary) || relation(answered, ps[LAST.primary].log)) && \
   (IS_EXCUSED(LAST.backup) || relation(answered, ps[LAST.backup].log)))
#define IS_DOWN(p) (ps[p].crashed && HAS_ROLE(LAST, p))

active proctype checker() {
  d_step {
    SET(file[0], 0, 0, 0, 1, NONE, 0);
    for (n : 0 .. 2) {
      SET(ps[n].view, 0, 0, 0, 1, NONE, 0);
      ps[n].stream = (n == 1 -> 0 : NONE);
      ps[n].mark = NONE;
      for (i : 0 .. 2) { ps[n].stream_to[i] = (n == 0 && i == 1 -> 0 : NONE) }
    }
    started = true
  }
end:
  do
  :: d_step {
      !IN_BOTH(IS_PREFIX);
      require(nothing_is_lost, IN_BOTH(IS_SUBSET));
      require(there_is_one_history, false)
    }
#ifndef SAFETY_ONLY
  /* When nothing else can happen, only a crash that no view has mended excuses a missing reply. */
  :: timeout && !ALL_ANSWERED && !IS_DOWN(0) && !IS_DOWN(1) && !IS_DOWN(2) ->
    require(every_push_is_answered, false)
#endif
#ifdef GOAL
  /* The newest primary must have inherited one push and taken another, so the events matter. */
  :: events == GOAL && ALL_ANSWERED && ps[LAST.primary].view.term == LAST.term &&
      ps[LAST.primary].inherited > 0 && ps[LAST.primary].inherited < PUSHES &&
      LENGTH(ps[LAST.primary].log) == PUSHES ->
    require(the_goal_is_not_reached, false)
#endif
  od
}
