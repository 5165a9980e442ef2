# One hospital, with a GPU. Put the invitation beside this file as site.invite, and then:
#   SCANS=/path/to/scans docker compose up --detach
# Without a GPU, remove `deploy` and FEDRAD_DEVICE.
name: fedrad-site

services:
  site:
    image: fedrad
    pull_policy: never
    restart: unless-stopped
    read_only: true
    tmpfs: ["/tmp:exec"]  # torch.compile loads the GPU launchers that it builds there
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    environment:
      FEDRAD_INVITE: /site/site.invite
      FEDRAD_DATA: /site/data
      FEDRAD_DEVICE: cuda
      HTTPS_PROXY:  # passed on from this machine, if it is set
    volumes:
      - {type: bind, source: ./site.invite, target: /site/site.invite, read_only: true}
      - {type: bind, source: "${SCANS:?Set SCANS to the directory of scans}", target: /site/data, read_only: true}
      - state:/state
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

volumes:
  state:
