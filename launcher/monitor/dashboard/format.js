// Figures as people read them. What is unknown is a dash.

const known = (format) => (value) => (value == null ? "–" : format(value));
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" });
const timeOfDay = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });

export const count = known((value) => (value < 100_000 ? whole : short).format(value));
export const rate = known((value) => (value > 0 && value < 10 ? value.toFixed(1) : count(value)));
export const percent = known((share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`));
export const cpu = known((value) => `${Math.round(value)}%`);
export const clock = (time) => timeOfDay.format(1000 * time);
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const latency = known((seconds) =>
  seconds < 0.9995 ? `${short.format(+(1000 * seconds).toFixed(seconds < 0.01 ? 1 : 0))} ms` : `${+seconds.toFixed(1)} s`,
);

export const duration = known((seconds) => {
  const [days, hours, minutes] = [86400, 3600, 60].map((unit) => Math.floor(seconds / unit));
  if (days) return `${days} d ${hours % 24} h`;
  if (hours) return `${hours} h ${minutes % 60} min`;
  return minutes ? `${minutes} min` : `${Math.max(0, Math.floor(seconds))} s`;
});

export const bytes = known((size) => {
  const power = size < 1 ? 0 : Math.min(Math.floor(Math.log2(size) / 10), 4);
  const scaled = size / 1024 ** power;
  return `${+scaled.toFixed(scaled < 10 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
});
